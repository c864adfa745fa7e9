"""The search for the best protocol within a budget of seconds: listing, ranking and finalists."""
