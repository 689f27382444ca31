"""Which features must live on one rank: each feature gets a label, and ops join the labels that they combine.

A tensor's labels are an integer array that broadcasts to its shape, so only the dims along which they vary take
memory. `FREE` marks an entry that comes from no labelled feature.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from shardmesh.parallel.analysis.layers import NORMS, RESHAPES, is_pointwise, mixed_dims
from shardmesh.parallel.analysis.trace import Op, Value

FREE = -1
Labels = np.ndarray

# Ops that combine or reorder entries along the dims in one argument, and are pointwise along the rest.
_ALONG = {
    **dict.fromkeys(("_softmax", "_safe_softmax", "_log_softmax", "cumsum", "cumprod", "sort", "topk"), "dim"),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "max", "min", "any", "all", "logsumexp"), "dim"),
    **dict.fromkeys(("flip", "roll"), "dims"),
}


class LabelSets:
    """Sets of labels, which only ever merge."""

    def __init__(self, count: int) -> None:
        self._parent = np.append(np.arange(count), FREE)  # Indexing with FREE gives FREE.

    def find(self, labels: Labels) -> Labels:
        roots = self._parent[labels]
        while not np.array_equal(above := self._parent[roots], roots):
            self._parent[roots] = self._parent[above]
            roots = self._parent[roots]
        self._parent[labels] = roots
        return roots

    def join(self, a: Labels, b: Labels) -> Labels:
        """Merge the sets of the entries that broadcast together, and label each pair."""
        a, b = np.broadcast_arrays(a, b)
        while True:
            a, b = self.find(a), self.find(b)
            apart = (a != b) & (a != FREE) & (b != FREE)
            if not apart.any():
                return compressed(np.maximum(a, b))
            np.minimum.at(self._parent, np.maximum(a, b)[apart], np.minimum(a, b)[apart])

    def join_along(self, labels: Labels, dims: Sequence[int]) -> Labels:
        axes = tuple(dims)
        return self.join(labels, labels.max(axes, keepdims=True)).max(axes, keepdims=True)


def compressed(labels: Labels) -> Labels:
    """The same labels, with size 1 along each dim where they do not vary."""
    for dim, size in enumerate(labels.shape):
        if size > 1 and (labels == (first := labels.take([0], dim))).all():
            labels = first
    return labels


def _spread(labels: Labels, shape: Sequence[int], dims: Sequence[int]) -> Labels:
    """The labels at the tensor's full size along `dims`."""
    dims = [dim % len(shape) for dim in dims]
    return np.broadcast_to(labels, [shape[d] if d in dims else size for d, size in enumerate(labels.shape)])


def _padded(labels: Labels, ndim: int) -> Labels:
    return labels.reshape((1,) * (ndim - labels.ndim) + labels.shape)


def _reshaped(labels: Labels, old: Sequence[int], new: Sequence[int]) -> Labels:
    """Only the runs of dims that hold varying labels are spread out before they are reshaped."""
    starts = {math.prod(old[:d]) for d in range(len(old) + 1)} & {math.prod(new[:d]) for d in range(len(new) + 1)}

    def run(shape: Sequence[int], dim: int) -> int:
        return max(start for start in starts if start <= math.prod(shape[:dim]))

    varying = {run(old, dim) for dim, size in enumerate(labels.shape) if size > 1}
    full = _spread(labels, old, [dim for dim in range(len(old)) if run(old, dim) in varying])
    return compressed(full.reshape([size if run(new, dim) in varying else 1 for dim, size in enumerate(new)]))


class LabelPropagator:
    """The labels of an op's outputs, from those of its inputs."""

    def __init__(self, classes: LabelSets, labels: dict[Value, Labels]) -> None:
        self.classes, self.labels = classes, labels
        self.pooled = False  # The last op reduced over all the features, as a norm over a whole projection does.

    def follow(self, op: Op) -> list[Labels | None] | None:
        """One entry for each leading output, or None for an op that cannot be followed."""
        self.pooled = False
        if any(0 in value.shape for value in op.outputs[:1]):
            return []
        rule: Callable[[Op], list[Labels | None] | None] | None = getattr(self, f"_op_{op.name}", None)
        if rule is not None:
            return rule(op)
        if op.name in RESHAPES:
            return [_reshaped(self.labels[op.inputs[0]], op.inputs[0].shape, op.outputs[0].shape)]
        if is_pointwise(op):
            return [self._joined(map(self._of, op.inputs), len(op.outputs[0].shape))] * len(op.outputs)
        if op.name.startswith("new_"):
            return []
        if op.name.startswith("_scaled_dot_product"):
            return self._attention(op)
        if op.name in _ALONG and op.arguments.get(_ALONG[op.name]) not in (None, ()):
            dims = op.arguments[_ALONG[op.name]]
            return self._along(op, [dims] if isinstance(dims, int) else dims)
        mixed = mixed_dims(op)
        return None if mixed is None else self._reduction(op, mixed)

    def _of(self, value: Value) -> Labels:
        return self.labels.get(value, np.full((1,) * len(value.shape), FREE))

    def _joined(self, operands: Iterable[Labels], ndim: int) -> Labels:
        result = np.full((1,) * ndim, FREE)
        for labels in operands:
            result = self.classes.join(result, _padded(labels, ndim))
        return result

    def _along(self, op: Op, dims: Sequence[int]) -> list[Labels | None]:
        ndim = len(op.inputs[0].shape)
        operands = (self.classes.join_along(self._of(x), dims) for x in op.inputs if len(x.shape) == ndim)
        labels = self._joined(operands, ndim)
        return [labels if len(out.shape) == ndim else labels.squeeze(tuple(dims)) for out in op.outputs]

    def _reduction(self, op: Op, dims: list[int]) -> list[Labels | None] | None:
        if op.inputs[0] not in self.labels:
            return None
        labels = self.classes.find(self.labels[op.inputs[0]])
        varying = {dim for dim, size in enumerate(compressed(labels).shape) if size > 1}
        if varying and varying <= set(dims):
            self.pooled = True
            return [labels] if op.name in NORMS else []
        labels = self.classes.join_along(labels, dims)
        return [labels if len(out.shape) == labels.ndim else labels.squeeze(tuple(dims)) for out in op.outputs]

    def _op_mm(self, op: Op) -> list[Labels | None]:
        *added, a, b = op.inputs
        left, right = self.classes.join_along(self._of(a), [-1]), self.classes.join_along(self._of(b), [-2])
        return [self._joined([left, right, *map(self._of, added)], len(a.shape))]

    _op_bmm = _op_addmm = _op_baddbmm = _op_mm

    def _attention(self, op: Op) -> list[Labels | None]:
        query, operands = op.inputs[0], []
        for x in op.inputs:
            labels = self.classes.join_along(self._of(x), [-2, -1])
            if x in op.inputs[1:3] and labels.shape[-3] > 1:  # Grouped-query attention.
                labels = labels.repeat(query.shape[-3] // x.shape[-3], -3)
            operands.append(labels)
        return [self._joined(operands, len(query.shape))]

    def _op_t(self, op: Op) -> list[Labels | None]:
        return [self._of(op.inputs[0]).T]

    def _op_transpose(self, op: Op) -> list[Labels | None]:
        return [self._of(op.inputs[0]).swapaxes(op.arguments["dim0"], op.arguments["dim1"])]

    def _op_permute(self, op: Op) -> list[Labels | None]:
        return [self._of(op.inputs[0]).transpose(op.arguments["dims"])]

    def _op_expand(self, op: Op) -> list[Labels | None]:
        return [_padded(self._of(op.inputs[0]), len(op.outputs[0].shape))]

    def _op_repeat(self, op: Op) -> list[Labels | None]:
        repeats = op.arguments["repeats"]
        labels = _padded(self._of(op.inputs[0]), len(repeats))
        return [np.tile(labels, [count if size > 1 else 1 for count, size in zip(repeats, labels.shape, strict=True)])]

    def _op_view_as_complex(self, op: Op) -> list[Labels | None]:
        return [self.classes.join_along(self._of(op.inputs[0]), [-1])[..., 0]]

    def _op_view_as_real(self, op: Op) -> list[Labels | None]:
        return [self._of(op.inputs[0])[..., None]]

    def _op_tril(self, op: Op) -> list[Labels | None]:
        return self._along(op, [-2, -1])

    _op_triu = _op_tril

    def _op_constant_pad_nd(self, op: Op) -> list[Labels | None]:
        pad = op.arguments["pad"]
        return self._along(op, [-1 - i for i in range(len(pad) // 2) if pad[2 * i] or pad[2 * i + 1]])

    def _op_index_select(self, op: Op) -> list[Labels | None] | None:
        x, index = op.inputs
        return None if index in self.labels else [self.classes.join_along(self._of(x), [op.arguments["dim"]])]

    def _op_index(self, op: Op) -> list[Labels | None] | None:
        x, *indices = op.inputs
        dims = [dim for dim, index in enumerate(op.arguments["indices"]) if index is not None]
        if dims[-1] - dims[0] >= len(dims) or any(i in self.labels or i.dtype.itemsize == 1 for i in indices):
            return None
        labels = self.classes.join_along(self._of(x), dims)
        made = len(op.outputs[0].shape) - labels.ndim + len(dims)
        return [labels.reshape(labels.shape[: dims[0]] + (1,) * made + labels.shape[dims[-1] + 1 :])]

    def _taken(self, op: Op, picks: Sequence[slice | int]) -> list[Labels | None]:
        labels = self._of(op.inputs[0])
        dim = op.arguments["dim"] % labels.ndim
        if labels.shape[dim] == 1:
            picks = [0 if isinstance(pick, int) else slice(None) for pick in picks]
        return [compressed(np.asarray(labels[(slice(None),) * dim + (pick,)])) for pick in picks]

    def _op_slice(self, op: Op) -> list[Labels | None]:
        return self._taken(op, [slice(op.arguments["start"], op.arguments["end"], op.arguments["step"])])

    def _op_select(self, op: Op) -> list[Labels | None]:
        return self._taken(op, [op.arguments["index"]])

    def _op_unbind(self, op: Op) -> list[Labels | None]:
        return self._taken(op, range(len(op.outputs)))

    def _op_split(self, op: Op) -> list[Labels | None]:
        ends = np.cumsum([out.shape[op.arguments["dim"]] for out in op.outputs]).tolist()
        return self._taken(op, [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)])

    _op_split_with_sizes = _op_unsafe_split = _op_split

    def _op_cat(self, op: Op) -> list[Labels | None]:
        parts = [(self._of(x), x.shape) for x in op.inputs if 0 not in x.shape]
        return [self._concatenated(parts, op.arguments["dim"] % len(op.outputs[0].shape))]

    def _op_stack(self, op: Op) -> list[Labels | None]:
        dim = op.arguments["dim"] % len(op.outputs[0].shape)
        parts = [(np.expand_dims(self._of(x), dim), (*x.shape[:dim], 1, *x.shape[dim:])) for x in op.inputs]
        return [self._concatenated(parts, dim)]

    def _concatenated(self, parts: list[tuple[Labels, tuple[int, ...]]], dim: int) -> Labels:
        ndim = len(parts[0][1])
        if all(labels.shape[dim] == 1 for labels, _ in parts):
            return self._joined((labels for labels, _ in parts), ndim)
        varying = [d for d in range(ndim) if any(labels.shape[d] > 1 for labels, _ in parts)]
        return compressed(np.concatenate([_spread(labels, shape, varying) for labels, shape in parts], dim))
