"""Sharding propagation: the notation of rules, and the solver that turns a rule into placements."""
