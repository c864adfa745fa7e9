"""The checks that decide whether a model may answer for a scan, or must abstain."""
