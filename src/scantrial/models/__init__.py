"""A model and its parts: readers, targets, and the checks that decide when it abstains."""
