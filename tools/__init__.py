"""Programs for maintainers. They run from a clone, and are not installed with the package."""
