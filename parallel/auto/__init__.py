"""Finding a plan from the data flow of one example run."""
