"""Writing a checkpoint, at once or in the background."""
