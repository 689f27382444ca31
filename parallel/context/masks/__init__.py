"""Which keys each query attends to, with no tensor of length squared."""
