"""The quality gate: scores for noise and motion, rulers that turn them into verdicts, training."""
