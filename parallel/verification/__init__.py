"""Comparing a parallel model with the same model on one device."""
