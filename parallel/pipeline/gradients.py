"""After a backward pass, gives every rank a `grad` for the parameters that have one on any stage."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from shardmesh.dtensor import DTensor
from shardmesh.dtensor.tensor import moved, wrap
from shardmesh.parallel import torch_private as private
from shardmesh.parallel.engine import Request, nodes_behind
from shardmesh.parallel.errors import PlanError
from shardmesh.parallel.fsdp.owned import match_gradients
from shardmesh.parallel.fsdp.slots import Slot, holder_of, slots_of
from shardmesh.parallel.fsdp.torch_private import node_of
from shardmesh.parallel.pipeline.forward.line import known_lines
from shardmesh.parallel.pipeline.forward.modules import Pipeline


def pipelines_among(nodes: list[Any]) -> list[Pipeline]:
    """Those whose modules or weights made these nodes of blanks, in an order that all ranks share."""
    marked = (getattr(getattr(node, "variable", node), "pipeline", None) for node in nodes)
    return sorted({each for each in marked if isinstance(each, Pipeline)}, key=lambda each: each.number)


def _shards(pipeline: Pipeline) -> list[Any]:
    slots = (slot for module in pipeline.program.model.modules() for slot in slots_of(module).values())
    return list({id(shard): shard for slot in slots if (shard := slot.sharded()) is not None}.values())


def _is_tied(shard: DTensor) -> bool:
    """Whether this rank and others each have a term of its gradient."""
    return shard._layout.is_held and len(shard._layout.owner.ranks) > 1  # type: ignore[union-attr]


def refuse_early_steps(pipeline: Pipeline) -> None:
    """Before a backward pass. Such a hook usually steps an optimizer, and the stages' copies would part."""
    for name, x in pipeline.program.model.named_parameters():
        if private.accumulation_hooks(x) and len(getattr(x._layout.owner, "ranks", ())) > 1:  # type: ignore[attr-defined]
            raise PlanError(
                f"{name} is on several stages, and has its whole gradient only after the backward pass; "
                "remove its hook of register_post_accumulate_grad_hook, and step it afterwards"
            )


@torch.no_grad()
def complete_gradients(pipeline: Pipeline) -> None:
    """One exchange on the host, and for each weight that is tied between ranks an all-reduce of its `grad`."""
    match_gradients(shards := _shards(pipeline))
    program = pipeline.program
    pipeline.aliases.deliver(program.additions.parameters, program.axes.everyone, pipeline.line.group.size)
    for shard in shards:
        if shard.grad is not None and _is_tied(shard):
            layout = shard._layout
            group = layout.mesh.group(layout.owner_axis)
            total = moved(shard.grad, layout)._current().to(layout.mesh.device).contiguous()
            group.subgroup(group.ranks[place] for place in layout.owner.ranks).all_reduce(total)
            shard.grad = wrap(total.to(shard.device), layout)


@contextmanager
def around_backward(request: Request) -> Iterator[None]:
    """For a pass that the user starts. If it goes through a pipeline, all the stages run it as one round."""
    lines = list(known_lines.values())
    nodes = [] if any(line.mail.is_open for line in lines) else nodes_behind(map(node_of, request.tensors))
    mails = {getattr(node, "mail", None) for node in nodes}
    lines, pipelines = [line for line in lines if line.mail in mails], pipelines_among(nodes)
    if lines and (request.inputs or request.create_graph):
        raise PlanError(
            "through a pipeline, backward() takes neither inputs= nor create_graph=True, and grad() does not work"
        )
    for pipeline in pipelines:
        refuse_early_steps(pipeline)
    with ExitStack() as outer:
        tied = [shard for pipeline in pipelines for shard in _shards(pipeline) if _is_tied(shard)]
        outer.enter_context(_new_terms_apart(tied))
        for node in nodes:
            if any(shards := _used_on_all_stages(node)):
                outer.enter_context(node.register_hook(partial(_to_owners, shards, pipelines)))
        with ExitStack() as rounds:
            for line in lines:
                rounds.enter_context(line.mail.round())
            yield
        for pipeline in pipelines:
            complete_gradients(pipeline)


@contextmanager
def _new_terms_apart(tied: list[Any]) -> Iterator[None]:
    """What is in `grad` before the pass has been summed already."""
    for shard in (shard for shard in tied if shard.grad is not None):
        shard.grad._current()  # Reduces what FSDP has held back.
    earlier = [shard.grad for shard in tied]
    for shard in tied:
        shard.grad = None
    try:
        yield
    finally:
        for shard, before in zip(tied, earlier, strict=True):
            if before is not None:
                shard.grad = before if shard.grad is None else before.add_(shard.grad)


def _used_on_all_stages(node: Any) -> list[Slot | None]:
    """For each input of an op outside the model, such as a penalty's: its slot, if it is a stage's parameter."""
    if hasattr(node, "way_back") and node.way_back[0].owner is not None:  # It was gathered on one stage alone.
        return []
    slots = (holder_of(getattr(leaf, "variable", node)) for leaf, _ in node.next_functions)
    return [slot if slot and slot.sharding.owners else None for slot in slots]


def _to_owners(slots: list[Slot | None], summed: list[Pipeline], gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
    """Each owner gets such a gradient whole, so where theirs are to be summed it is divided."""

    def placed(slot: Slot, x: Any) -> DTensor:
        layout = slot.sharded()._layout
        x = x if isinstance(x, DTensor) else DTensor.from_local(x, layout.mesh)
        x = x.redistribute(placements=layout.placements)
        return x / len(layout.owner.ranks) if vars(slot.module)["_parallel_pipeline"] in summed else x

    return tuple(x if slot is None or x is None else placed(slot, x) for slot, x in zip(slots, gradients, strict=True))
