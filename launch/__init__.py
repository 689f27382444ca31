"""The `shardmesh` command, which starts and supervises ranks. It has no Python interface."""

__all__: list[str] = []
