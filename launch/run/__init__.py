"""`shardmesh run`, which starts a job's ranks and supervises them."""
