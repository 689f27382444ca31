"""Reading a checkpoint into a state, on any mesh."""
