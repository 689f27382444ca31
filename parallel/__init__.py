"""Tensor, sequence and fully sharded parallelism for ordinary modules."""
