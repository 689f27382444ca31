"""`shardmesh checkpoint`, which works on files alone, in one process."""
