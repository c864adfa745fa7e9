"""Builds the quality model that the package ships, its ruler and the learned heuristic."""
