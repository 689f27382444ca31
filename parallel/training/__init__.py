"""The one call that parallelizes a model, and what a training loop uses with it."""
