"""Logits that are never whole: an output layer returns a recipe, which losses follow a slice at a time."""
