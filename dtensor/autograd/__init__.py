"""Where gradients get their layouts: into, out of and between DTensors, and beside plain tensors."""
