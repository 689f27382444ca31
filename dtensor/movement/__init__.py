"""Moving local tensors from one layout to another, with no autograd."""
