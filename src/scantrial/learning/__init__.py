"""The training loop, and ways to learn a sampling."""
