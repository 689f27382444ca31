"""Where bytes go: folders, object stores and pinned host memory."""
