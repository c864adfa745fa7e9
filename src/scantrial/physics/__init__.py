"""MRI physics on arrays: transforms, coils and signal models. It knows no files or patients."""
