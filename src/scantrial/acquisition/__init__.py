"""What a shorter scan would have measured, and what it costs."""
