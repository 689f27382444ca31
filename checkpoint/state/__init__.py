"""The state in memory: its tree, its names, its shards, and the models and optimizers that it comes from."""
