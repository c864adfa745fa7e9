"""The one training loop, what it trains, and the samplings that are learned or searched."""
