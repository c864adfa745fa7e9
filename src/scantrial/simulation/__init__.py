"""The forward model: what a protocol would have measured of a full scan."""
