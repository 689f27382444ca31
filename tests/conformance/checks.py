"""Checks one op of PyTorch's installed OpInfo database on sharded tensors, against the same op on whole ones."""

import random
import re
import warnings
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_flatten, tree_map, tree_map_only

from tests.dtensor.oracle import term

# These have no defined value on a sharded tensor, or do not repeat themselves. They may raise, but must not hang.
UNDEFINED = re.compile(r"(new_)?empty|resize_|as_strided|sparse\.|to_sparse|jiterator|linalg\.lstsq")
# The database lists these forms, but one device refuses them for all its float32 samples.
_REFUSED = {"inplace": {"float_power"}, "out": {"equal", "_batch_norm_with_update", "histogramdd"}}


@dataclass(frozen=True)
class Options:
    samples: int = 2
    seed: int = 0
    dtype: torch.dtype = torch.float32
    form: str = "function"
    second_order: bool = False
    device: str = "cpu"


def database(options):
    from torch.testing._internal.common_methods_invocations import op_db

    has_form = {"inplace": lambda op: op.inplace_variant, "out": lambda op: op.supports_out}.get(options.form, bool)
    ops = [op for op in op_db if op.supports_dtype(options.dtype, options.device) and has_form(op)]
    return [op for op in ops if options.dtype != torch.float32 or op.name not in _REFUSED.get(options.form, ())]


def stack(name, device):
    """The public names of shardmesh or of PyTorch's DTensor, with meshes of 4 and of 2 x 2 ranks."""
    if name == "torch":
        from torch.distributed import tensor as api
    else:
        from shardmesh import dtensor as api
    meshes = [api.init_device_mesh(device, shape) for shape in ((4,), (2, 2))]
    return SimpleNamespace(**vars(api), line=meshes[0], grid=meshes[1])


def scenarios(api, rng):
    """Each is a mesh and a way to choose a tensor's placements. Sizes such as 5 leave uneven and empty shards."""

    def shard(x, dim):
        return api.Shard(dim % x.ndim) if x.ndim else api.Replicate()

    def anything(x):
        return rng.choice([api.Replicate(), api.Partial(), *map(api.Shard, [*range(x.ndim)] * 2)])

    yield api.line, lambda x: [shard(x, 0)]
    yield api.line, lambda x: [shard(x, -1)]
    yield api.line, lambda x: [api.Partial() if x.is_floating_point() else api.Replicate()]
    yield api.grid, lambda x: [shard(x, 0), shard(x, 1)]
    yield api.line, lambda x: [anything(x)]
    yield api.grid, lambda x: [anything(x), anything(x)]


def check(api, op, options):
    """Raises if anything differs. Returns how many cases were compared."""
    rng = random.Random(f"{op.full_name} {options.seed}")
    torch.manual_seed(options.seed)
    differentiable = options.dtype in op.supported_backward_dtypes(options.device)
    differentiable &= options.form in ("function", "inplace")
    differentiable &= op.supports_inplace_autograd if options.form == "inplace" else op.supports_autograd
    samples = list(op.sample_inputs(options.device, options.dtype, requires_grad=differentiable))
    samples = [sample for sample in samples if not (options.form == "inplace" and sample.broadcasts_input)]
    compared, wrong = 0, []
    chosen = rng.sample(samples, min(len(samples), options.samples))
    for index, sample in enumerate([*chosen, *samples]):
        if index >= len(chosen) and compared:  # The others serve only if one device can run none of the chosen.
            break
        arguments = ((sample.input, *sample.args), sample.kwargs)
        if any(isinstance(x, torch.Tensor) and x.layout != torch.strided for x in tree_flatten(arguments)[0]):
            continue
        try:
            want = _run(op, arguments, options, _copy, sample.output_process_fn_grad)
        except Exception:
            continue  # One device has no value for this sample either.
        for mesh, choose in scenarios(api, rng):
            used = []

            def sharded(x, mesh=mesh, choose=choose, used=used):
                if x.device.type != options.device:
                    return _copy(x)  # Some arguments have to be on the host.
                used.append((tuple(x.shape), choose(x)))
                return place(api, x, mesh, used[-1][1])

            try:
                got = _run(op, arguments, options, sharded, sample.output_process_fn_grad)
                both = pairs(api, got, want)
            except Exception as error:
                error.add_note(f"{sample.summary()} as {used}")
                raise
            if not re.match("(new_)?empty", op.name):
                wrong += [f"{text} for {sample.summary()} as {used}" for text in differences(both)]
            compared += 1
    # Only now, since one rank may see a difference that the others do not.
    assert not wrong, wrong[0]
    return compared


def _copy(x):
    return x.detach().resolve_conj().clone().requires_grad_(x.requires_grad)


def place(api, x, mesh, placements):
    whole = _copy(x).detach()
    settled = [api.Replicate() if placement.is_partial() else placement for placement in placements]
    local = api.distribute_tensor(whole, mesh, settled, src_data_rank=None).to_local()
    for axis, placement in enumerate(placements):
        if placement.is_partial("max"):
            local = (
                local if mesh.get_local_rank(axis) == 1 or x.dtype == torch.bool else torch.minimum(local, local - 1)
            )
        elif placement.is_partial():
            local = term(local, mesh.get_local_rank(axis))
    # Lay the part out in memory as the whole is, which decides the order of random numbers.
    order = sorted(range(x.ndim), key=lambda dim: -whole.stride(dim))
    local = local.permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])
    sharded = api.DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())
    return sharded.requires_grad_(x.requires_grad)


def _run(op, arguments, options, place, defined):
    """The results, the inputs afterwards, and the gradients."""
    args, kwargs = tree_map_only(torch.Tensor, place, arguments)
    inputs = [x for x in tree_flatten((args, kwargs))[0] if isinstance(x, torch.Tensor)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if options.form == "out":
            like = op.op(*tree_map_only(torch.Tensor, _copy, arguments[0]), **arguments[1])
            like = tuple(like) if isinstance(like, tuple) else like
            kwargs = {**kwargs, "out": tree_map(lambda x: place(torch.zeros_like(x)), like)}
        torch.manual_seed(1)
        if options.form == "inplace":
            args = (args[0].clone(), *args[1:])
            op.inplace_variant(*args, **kwargs)
            result = args[0]
        else:
            result = op.op(*args, **kwargs)
        results = tree_flatten([result, kwargs.get("out")])[0]
        if options.form == "sharing":
            _write_to_each([*results, *inputs])
        leaves = [x for x in inputs if x.requires_grad]
        second_order = options.second_order and op.supports_gradgrad
        # An eigenvector, say, has a gradient only up to its phase, which the sample knows how to remove.
        first = _gradients(tree_flatten(defined(result))[0] if leaves else [], leaves, place, second_order)
        second = _gradients(first, leaves, place, False) if second_order else []
    found = {"results": results, "inputs": inputs, "gradients": first, "second": second}
    return tree_map_only(torch.Tensor, torch.Tensor.detach, found)


def _write_to_each(values):
    """Afterwards the values show which of the tensors share memory."""
    for x in values:
        if isinstance(x, torch.Tensor) and 0 not in x.stride():
            x.logical_not_() if x.dtype == torch.bool else x.add_(1)


def _gradients(results, leaves, place, create_graph):
    outputs = [x for x in results if isinstance(x, torch.Tensor) and x.requires_grad]
    if not outputs or not leaves:
        return []
    generator = torch.Generator().manual_seed(2)
    upstream = [torch.randn(x.shape, dtype=x.dtype, generator=generator, device="cpu").to(x.device) for x in outputs]
    upstream = [grad if type(x) is torch.Tensor else place(grad) for x, grad in zip(outputs, upstream, strict=True)]
    return torch.autograd.grad(outputs, leaves, upstream, allow_unused=True, create_graph=create_graph)


def pairs(api, got, want):
    """Each value beside the expected one. Comparing this rank's part checks the replicas too, and needs no gather."""
    found = []
    for name in want:
        for index, (a, b) in enumerate(zip(got[name], want[name], strict=True)):
            part = b
            if isinstance(a, api.DTensor) and isinstance(b, torch.Tensor) and a.shape == b.shape and a.dtype == b.dtype:
                mesh, settled = a.device_mesh, [api.Replicate() if p.is_partial() else p for p in a.placements]
                part = api.distribute_tensor(b.resolve_conj(), mesh, settled, src_data_rank=None).to_local()
                part = part.to(b.device)  # An op on a CUDA mesh may give a CPU tensor.
                a = (a if list(a.placements) == settled else a.redistribute(mesh, settled)).to_local()
            elif isinstance(a, api.DTensor):
                a = a.full_tensor()
            found.append((f"{name}[{index}]", a, part, _tolerance(b)))
    return found


def _tolerance(want):
    """Sums are taken in another order, so allow 100 roundings of the largest entry, or 4 in 16-bit types."""
    if not isinstance(want, torch.Tensor) or not (want.is_floating_point() or want.is_complex()) or not want.numel():
        return 0.0
    largest = max(want.to(torch.complex128).abs().nan_to_num(0, 0, 0).max().item(), 1.0)
    return largest * torch.finfo(want.dtype).eps * (100 if torch.finfo(want.dtype).bits > 16 else 4)


def differences(pairs):
    for name, got, want, tolerance in pairs:
        try:
            if isinstance(want, torch.Tensor | float):
                assert_close(got, want, rtol=0, atol=tolerance, equal_nan=True)
            else:
                assert got == want, f"{got} is not {want}"
        except (AssertionError, TypeError) as error:
            yield f"{name}: {' '.join(str(error).split())}"
