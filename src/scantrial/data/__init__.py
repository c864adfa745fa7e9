"""Scans, measurements, targets and cohorts, and the files that they come from."""
