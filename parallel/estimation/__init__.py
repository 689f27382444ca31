"""What a training step would cost one rank of a GPU job, found on one CPU."""
