"""What a model computes, found by tracing an example call. It knows of no kind of parallelism."""
