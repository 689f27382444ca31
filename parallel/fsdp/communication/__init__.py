"""How a unit's parameters are gathered and its gradients reduced."""
