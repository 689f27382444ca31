"""Random numbers that are the same as one device's, however the tensor is sharded."""
