"""Running an op on DTensors: plan it once, cache the plan, and run it on local tensors."""
