"""Tensor and sequence parallelism: styles, and the plans that apply them to modules."""
