"""The figures of a trial's report."""
