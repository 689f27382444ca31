"""The rules of torch's own ops, by family. Importing this package registers them."""

from shardmesh.dtensor.rules import (  # noqa: F401
    attention,
    batched,
    composites,
    convolution,
    creation,
    indexing,
    joining,
    losses,
    matmul,
    norms,
    pointwise,
    random,
    reductions,
    scans,
    softmax,
    views,
)
