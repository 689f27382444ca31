"""What a process knows of its job: its rank, its device, the store through which ranks meet, and its groups."""
