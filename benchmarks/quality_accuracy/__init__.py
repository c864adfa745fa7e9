"""How right the quality gate is on real scans: the figures of docs/results.md."""
