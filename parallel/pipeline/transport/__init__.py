"""Carries tensors between stages, and their gradients back."""
