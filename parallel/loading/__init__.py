"""The data loader: each rank reads its rows of every batch, from one global position."""
