"""Saves memory by running a block again in the backward pass."""
