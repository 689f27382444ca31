"""Sharded checkpoints that load on any mesh."""
