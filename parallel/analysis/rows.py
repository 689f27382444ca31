"""Whether a module treats each row of a batch by itself, so that ranks can run it on their own rows.

The module is traced on two rows and on many. The dim that differs in size between the two runs is where a tensor has
its rows, and an argument that differs is a use of their number. What is left to check is that no op works along that
dim, and that tensors which meet have their rows in one order. An op that is not known here proves nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import torch

from shardmesh.parallel.analysis.layers import NORMS, RESHAPES, is_pointwise
from shardmesh.parallel.analysis.trace import Op, Value, bases_of, values_in


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_FACTORIES = _names("zeros ones full empty empty_strided rand randn randint")
_REARRANGE = _names("t transpose permute expand diagonal")
# They work along the dims in their `dim` or `dims`, and on each index of the other dims by itself.
_ALONG = _names(
    """_softmax _safe_softmax _log_softmax cumsum cumprod cummax cummin logcumsumexp sort topk kthvalue median mode
    gather scatter scatter_add scatter_reduce index_select index_add index_copy index_fill max min argmax argmin any all
    sum nansum mean prod var std var_mean std_mean amax amin logsumexp linalg_vector_norm count_nonzero flip roll glu
    slice select unbind split split_with_sizes unsafe_split unsafe_split_with_sizes slice_scatter select_scatter cat
    linalg_cross _fft_r2c _fft_c2c _fft_c2r"""
)
_BY_MATRIX = _names("tril triu linalg_solve_triangular linalg_inv_ex linalg_cholesky_ex")
_BY_FIRST_DIM = (
    *("convolution", "native_group_norm", "im2col", "col2im", "grid_sampler", "pixel_", "upsample_", "_upsample_"),
    *("max_pool", "avg_pool", "adaptive_", "_adaptive_", "reflection_pad", "replication_pad", "_prelu_kernel"),
)
# Arguments that may follow the number of rows, because the result's shape shows what they did.
_SIZES = _names("size shape stride repeats output_size N")


class NotRowWise(Exception):
    """Says what the module does, as the end of a sentence that starts with "it"."""


@dataclass(frozen=True)
class Rows:
    """Where a tensor has its rows, and in what order.

    Attributes:
        dim: The dim that grows with their number.
        order: A number says that the dim is `order x rows x rest`. Another object stands for one list of tokens that
            a router picked or sorted. None fits any order, as zeros do.
        target: If the entries are indices into a dim of rows, each into its own row: that dim's order and size.
    """

    dim: int
    order: Any = 1
    target: tuple[Any, int] | None = None


# What a router finds by counting over all rows. It may steer a loop over experts, and nothing else.
COUNTS = Rows(-1, "counts")
# The tokens of an expert that got none.
_EMPTY = Rows(-1, "empty")
# For all of an op's outputs or for each. The dims are filled in from the shapes.
Result = Rows | list[Rows] | None


class RowPropagator:
    """Follows the rows through the ops of the run on two rows, beside those of the run on `many`."""

    def __init__(self, rows: dict[Value, Rows], many: int) -> None:
        self.rows, self.many = rows, many
        self.reads_counts = False
        self._grown: dict[Value, int | None] = {}

    def follow_all(self, ops: Sequence[Op], others: Sequence[Op], needed: set[Op]) -> None:
        if [op.func for op in ops] != [op.func for op in others]:
            raise NotRowWise("runs other ops for another number of rows")
        for op, other in zip(ops, others, strict=True):
            try:
                if op in needed:
                    self._follow(op, other)
            except NotRowWise as error:
                place = f" in {op.call.name}" if op.call.name else ""
                raise NotRowWise(f"{error} ({op.name}{place})") from None

    def _follow(self, op: Op, other: Op) -> None:
        if len(op.outputs) != len(other.outputs):
            raise NotRowWise("takes the rows apart")
        for value, larger in zip(op.outputs, other.outputs, strict=True):
            self._grown[value] = _grown_dim(value.shape, larger.shape, self.many)
        _check_numbers(op, other)
        given = [self.rows[x] for x in op.inputs if x in self.rows]
        grows = any(self._grown[value] is not None for value in op.outputs)
        if op.is_random and not grows and not given:
            raise NotRowWise("draws random numbers that all the rows share")
        if op.name.startswith("new_") or op.name.endswith("_like") or op.name in _FACTORIES:
            result: Result = Rows(0, None) if grows else None
        elif not (given or grows):
            return
        elif not given and op.name not in ("expand", "repeat", "arange"):
            raise NotRowWise("computes with the number of rows")
        elif _EMPTY in given:
            result = self._of_empty(op)
        elif COUNTS in given and op.name != "_grouped_mm":
            result = self._of_counts(op, given)
        else:
            result = self._rule(op)(op)
        self._record(op, result)

    def _record(self, op: Op, results: Result) -> None:
        for value, result in zip(op.outputs, results if isinstance(results, list) else repeat(results), strict=False):
            dim = self._grown[value]
            if result is None or result in (COUNTS, _EMPTY):
                found = result
            elif dim is not None:
                found = replace(result, dim=dim)
            elif 0 in value.shape:
                found = _EMPTY
            else:
                found = self._reduced(op)
            if found is not None:
                self.rows[value] = found
        if op.written is not None and (written := self.rows.get(op.written)) is not None:
            for base in bases_of(op.written):
                if base not in self.rows:
                    raise NotRowWise("writes what it computed from the rows to a tensor that they share")
                if self.rows[base].order is None:
                    self.rows[base] = replace(self.rows[base], order=written.order)

    def _reduced(self, op: Op) -> Rows:
        if op.name in ("sum", "any") and not op.inputs[0].dtype.is_floating_point:
            return COUNTS
        raise NotRowWise("combines rows")

    def _rule(self, op: Op) -> Callable[[Op], Result]:
        if (rule := getattr(self, f"_op_{op.name}", None)) is not None:
            return rule
        if op.name in RESHAPES:
            return self._reshape
        if op.name in _REARRANGE:
            return lambda op: self.rows.get(op.inputs[0], Rows(0, None))
        if is_pointwise(op):
            return self._pointwise
        if op.name in _ALONG:
            return self._along
        if op.name in NORMS:
            return lambda op: self._before_last(op, len(op.arguments["normalized_shape"]))
        if op.name in _BY_MATRIX:
            return lambda op: self._before_last(op, 2)
        if op.name.startswith(_BY_FIRST_DIM):
            return self._by_first_dim
        raise NotRowWise("runs an op that may combine rows")

    def _joined(self, values: Iterable[Value]) -> Rows:
        """The order of tensors whose rows meet entry by entry."""
        found = [self.rows[x] for x in values if x in self.rows]
        if any(rows.target is not None for rows in found):
            raise NotRowWise("computes with the rows' numbers")
        return self._in_one_order(found)

    @staticmethod
    def _in_one_order(found: Iterable[Rows]) -> Rows:
        orders = {rows.order for rows in found} - {None}
        if len(orders) > 1:
            raise NotRowWise("pairs different rows")
        return Rows(0, next(iter(orders), None))

    def _of_empty(self, op: Op) -> Rows:
        if op.name in ("index_put", "index_add", "index_copy", "scatter_add") and op.inputs[0] in self.rows:
            return self.rows[op.inputs[0]]
        if not op.outputs or any(0 not in value.shape for value in op.outputs):
            raise NotRowWise("combines rows")
        return _EMPTY

    def _of_counts(self, op: Op, given: list[Rows]) -> Rows | None:
        if set(given) != {COUNTS} or any(x.requires_grad for x in op.inputs):
            raise NotRowWise("combines rows")
        if op.name in ("nonzero", "_local_scalar_dense"):
            if not _asks_for_any(op.inputs[0], is_read=op.name != "nonzero"):
                raise NotRowWise("reads a value that depends on all the rows")
            self.reads_counts = True
            return None
        return COUNTS

    def _pointwise(self, op: Op) -> Rows:
        rows, divisor = self.rows.get(op.inputs[0]), op.arguments.get("other")
        if rows is None or rows.target is None:
            return self._joined(op.inputs)
        order, size = rows.target
        if op.name in ("_to_copy", "clone", "alias"):
            return rows
        if isinstance(order, int) and isinstance(divisor, int) and size % (2 * order * divisor) == 0:
            if op.name == "floor_divide" or op.arguments.get("rounding_mode"):
                return replace(rows, target=(order, size // divisor))
            if op.name == "remainder":
                return replace(rows, target=None)
        return self._joined(op.inputs)

    _op_floor_divide = _op_uniform = _op_normal = _op_exponential = _op_log_sigmoid_forward = _pointwise

    def _reshape(self, op: Op) -> Result:
        (x,), (out,) = op.inputs, op.outputs
        rows, dim = self.rows[x], self._grown[out]
        if rows.target == (rows.order, 0) and len(out.shape) == 1:
            return self._columns(rows)[0]
        if dim is None:
            return rows
        before, now = math.prod(x.shape[: rows.dim]), math.prod(out.shape[:dim])
        if before == now and (x.shape[rows.dim] == out.shape[dim] or rows.order == 1):
            return rows
        order = 1 if rows.order is None else rows.order
        if not isinstance(order, int) or before * order % now or out.shape[dim] % (2 * before * order // now):
            raise NotRowWise("reshapes across rows")
        return replace(rows, order=before * order // now)

    def _along(self, op: Op) -> Result:
        dims = op.arguments.get("dim", op.arguments.get("dims"))
        for x in op.inputs:
            if x in self.rows and self.rows[x].dim in _dims(dims, len(x.shape)):
                return self._along_rows(op)
        if op.name.startswith("index_") and op.arguments["index"] in self.rows:
            return self._along_rows(op)
        first = self.rows.get(op.inputs[0])
        if first and op.name in ("slice", "select", "unbind"):
            if first.target != (first.order, 0) or op.name == "slice":
                return first
            return self._columns(first) if op.name == "unbind" else self._columns(first)[op.arguments["index"]]
        return self._joined(op.inputs)

    def _along_rows(self, op: Op) -> Result:
        x, index = op.inputs[0], op.arguments.get("index")
        if op.name in ("sum", "any") or (op.name == "slice" and x.shape == op.outputs[0].shape):
            return self.rows[x]
        if op.name == "cat":
            parts = [part for part in op.inputs if 0 not in part.shape]
            order = self._joined(parts).order
            if isinstance(order, int) and len({part.shape for part in parts}) == 1:
                return Rows(0, order * len(parts))
        if op.name == "sort" and len(x.shape) == 1 and not x.dtype.is_floating_point:
            rows = self.rows[x]
            # Sorting a permutation undoes it.
            order = rows.target[0] if rows.target and rows.target[1] == x.shape[0] else op
            return [Rows(0, order, rows.target), Rows(0, order, (rows.order, x.shape[0]))]
        if isinstance(index, Value) and index in self.rows and op.name != "index_fill":
            dim = op.arguments["dim"] % len(x.shape)
            if op.name in ("index_select", "gather"):
                return self._read(x, {dim: index})
            return self._write(op, {dim: index}, op.inputs[2:])
        raise NotRowWise("works along the rows")

    def _before_last(self, op: Op, count: int) -> Rows:
        if any(self.rows[x].dim >= len(x.shape) - count for x in op.inputs if x in self.rows):
            raise NotRowWise("works along the rows")
        return self._joined(op.inputs)

    def _by_first_dim(self, op: Op) -> Rows:
        data = op.inputs if op.name.startswith("grid_sampler") else op.inputs[:1]
        if any(x in self.rows and (x not in data or self.rows[x].dim) for x in op.inputs):
            raise NotRowWise("works along the rows")
        return self._joined(data)

    def _op_native_batch_norm(self, op: Op) -> Rows:
        if op.arguments["training"]:
            raise NotRowWise("takes statistics over the rows")
        return self._by_first_dim(op)

    def _op_constant_pad_nd(self, op: Op) -> Rows:
        pad, (x,) = op.arguments["pad"], op.inputs
        at = 2 * (len(x.shape) - 1 - self.rows[x].dim)
        if any(pad[at : at + 2]):
            raise NotRowWise("works along the rows")
        return self._joined([x])

    def _op_view_as_real(self, op: Op) -> Rows:
        return self._joined(op.inputs)

    _op_view_as_complex = _op__conj = _op_stack = _op_embedding = _op_bucketize = _op_view_as_real

    def _op_searchsorted(self, op: Op) -> Rows:
        if (rows := self.rows.get(op.inputs[0])) and rows.dim == len(op.inputs[0].shape) - 1:
            raise NotRowWise("works along the rows")
        return self._joined(op.inputs)

    def _op_mm(self, op: Op) -> Rows:
        *_, a, b = op.inputs
        for x, inner in ((a, len(a.shape) - 1), (b, max(len(b.shape) - 2, 0))):
            if x in self.rows and self.rows[x].dim == inner:
                raise NotRowWise("combines rows")
        return self._joined(op.inputs)

    _op_bmm = _op_addmm = _op_baddbmm = _op_mv = _op_mm

    def _op__grouped_mm(self, op: Op) -> Rows:
        tokens, weights = op.inputs[:2]
        if weights in self.rows or len(weights.shape) != 3 or tokens not in self.rows or self.rows[tokens].dim:
            raise NotRowWise("combines rows")
        if not isinstance(self.rows[tokens].order, Op):
            raise NotRowWise("groups rows that it has not sorted")
        return self._joined([tokens])

    def _op_attention_across_positions(self, op: Op) -> Rows:
        """When the rows are positions: attention that the ranks compute together. Its mask is for the whole row."""
        inputs = [self.rows.get(x) for x in op.inputs]
        if any(rows is None or rows.dim != 2 or rows.order != 1 for rows in inputs[:3]) or any(inputs[3:]):
            raise NotRowWise("attends to something other than its rows")
        return self._joined(op.inputs)

    def _op_unfold(self, op: Op) -> Rows:
        (x,) = op.inputs
        if self.rows[x].dim == op.arguments["dimension"] % len(x.shape):
            raise NotRowWise("works along the rows")
        return self._joined([x])

    def _op_repeat(self, op: Op) -> Rows:
        (x,), repeats = op.inputs, op.arguments["repeats"]
        if (rows := self.rows.get(x)) is None:
            return Rows(0, 1)
        times = repeats[len(repeats) - len(x.shape) + rows.dim]
        if times > 1 and not isinstance(rows.order, int):
            raise NotRowWise("works along the rows")
        return replace(rows, order=rows.order * times) if times > 1 else rows

    # The rest is what routers do: they pick or sort tokens, compute on those, and put the results back.

    def _op_arange(self, op: Op) -> Rows:
        if op.arguments.get("start", 0) != 0 or op.arguments.get("step", 1) != 1:
            raise NotRowWise("computes with the rows' numbers")
        return Rows(0, 1, (1, op.outputs[0].shape[0]))

    def _op_histc(self, op: Op) -> Rows:
        return COUNTS

    _op_bincount = _op_histc

    def _op_nonzero(self, op: Op) -> Rows:
        """One column holds indices into the rows, so only `_columns` may read the result."""
        return Rows(0, op, (op, 0))

    def _columns(self, found: Rows) -> list[Rows]:
        mask = found.order.inputs[0]
        rows = self.rows[mask]
        columns = [Rows(0, found.order)] * len(mask.shape)
        columns[rows.dim] = Rows(0, found.order, (rows.order, mask.shape[rows.dim]))
        return columns

    def _indices(self, op: Op) -> dict[int, Value]:
        """By the dim that each reads. A mask over the rows becomes the indices of a list of tokens."""
        indices, dim = {}, 0
        for index in op.arguments["indices"]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if is_mask and (rows := self.rows.get(index)) is not None:
                picked = indices[dim + rows.dim] = Value((1,), torch.long)
                self.rows[picked] = Rows(0, index, (rows.order, index.shape[rows.dim]))
            elif index is not None:
                indices |= dict.fromkeys(range(dim, dim + (len(index.shape) if is_mask else 1)), index)
            dim += len(index.shape) if is_mask else 1
        return indices

    def _read(self, x: Value, indices: dict[int, Value]) -> Rows:
        rows = self.rows.get(x)
        if rows is None:
            return self._joined(indices.values())
        if rows.dim not in indices:
            if any(index in self.rows for index in indices.values()):
                raise NotRowWise("pairs different rows")
            return rows
        into = self.rows.get(indices[rows.dim])
        size = x.shape[rows.dim]
        if into is None or into.target is None or into.target[1] != size or rows.order not in (None, into.target[0]):
            raise NotRowWise("picks rows by their numbers")
        others = self._joined(index for dim, index in indices.items() if dim != rows.dim)
        return replace(self._in_one_order([into, others]), target=rows.target)

    def _write(self, op: Op, indices: dict[int, Value], sources: Sequence[Value]) -> Rows:
        x = op.inputs[0]
        if x not in self.rows:
            raise NotRowWise("combines rows")
        rows, picked = self.rows[x], self._read(x, indices)
        order = self.rows[indices[rows.dim]].target[0] if rows.dim in indices else rows.order  # type: ignore[index]
        given = [self.rows[source] for source in sources if source in self.rows]
        if given and sources[0].maker is not None and sources[0].maker.name == "arange":
            return Rows(0, order, (picked.order, sources[0].shape[0]))  # The inverse of a permutation.
        common = self._in_one_order([picked, self._joined(sources)])
        return Rows(0, common.order if order is None else order)

    def _op_index(self, op: Op) -> Rows:
        return self._read(op.inputs[0], self._indices(op))

    def _op_index_put(self, op: Op) -> Rows:
        return self._write(op, self._indices(op), [op.arguments["values"]])


def _asks_for_any(counts: Value, is_read: bool) -> bool:
    """Whether all that is learnt of counts is which are zero."""
    op = counts.maker
    if op is None or counts.dtype != torch.bool:
        return not is_read
    if op.name in ("eq", "ne", "gt"):
        return op.arguments["other"] == 0
    is_passed_on = op.func.is_view or op.name in ("logical_not", "bitwise_not")
    return op.name == "any" or (is_passed_on and _asks_for_any(op.inputs[0], is_read))


def _dims(dims: Any, ndim: int) -> list[int]:
    dims = [dims] if isinstance(dims, int) else dims or range(ndim)
    return [dim % ndim for dim in dims]


def _grown_dim(two: tuple[int, ...], more: tuple[int, ...], many: int) -> int | None:
    if two == more:
        return None
    dims = [dim for dim, (a, b) in enumerate(zip(two, more, strict=False)) if a != b]
    if len(two) != len(more) or len(dims) != 1:
        raise NotRowWise("pairs different rows")
    if many * two[dims[0]] != 2 * more[dims[0]]:
        raise NotRowWise("adds or drops rows")
    return dims[0]


def _check_numbers(op: Op, other: Op) -> None:
    made = [[(x.shape, repr(x.constant)) for x in each.outputs] for each in (op, other)]
    if op.name == "lift_fresh" and made[0] != made[1]:
        raise NotRowWise("computes with the number of rows")
    for name, value in op.arguments.items():
        is_size = name in _SIZES or (name == "end" and op.name in ("arange", "slice"))
        if not (is_size or values_in(value)) and repr(value) != repr(other.arguments[name]):
            raise NotRowWise("computes with the number of rows")
