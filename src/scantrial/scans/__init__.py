"""The commands that work on scans, outside any trial: `inspect`, `recon` and `simulate`."""
