"""Pipeline parallelism: each rank runs the whole forward, and computes only what belongs to its stages."""
