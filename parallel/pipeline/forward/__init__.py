"""One forward on all stages: each call runs on one of them, and the others learn only its results' shapes."""
