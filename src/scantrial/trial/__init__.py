"""Studies, runs and the models that they leave."""
