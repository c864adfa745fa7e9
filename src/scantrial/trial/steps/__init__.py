"""The functions that a run's steps call: they train, search, calibrate and evaluate."""
