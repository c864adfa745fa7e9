"""Looking at one file or cohort: what is in it, and its image."""
