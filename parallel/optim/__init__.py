"""Optimizers that need whole matrices."""
