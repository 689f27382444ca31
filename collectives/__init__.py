"""Groups of ranks, their collectives and back ends."""
