"""The `shardmesh` command, which starts and supervises ranks."""
