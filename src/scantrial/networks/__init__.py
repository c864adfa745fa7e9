"""Neural networks that know nothing of MRI."""
