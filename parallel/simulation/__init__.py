"""The CPU standing in for a GPU: it skips kernels, and keeps books on their memory and their work."""
