"""Keeps users' code right where a plain tensor is only one rank's share, or says that it is not."""
