"""Fourier transforms and phase. Knows nothing of files or patients."""
