"""Fitting a scanner to real pairs of scans, and simulating one on files and cohorts."""
