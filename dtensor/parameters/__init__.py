"""Putting DTensors in the place of a module's parameters and buffers."""
