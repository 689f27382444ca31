"""Device meshes and the tensors that are sharded over them."""
