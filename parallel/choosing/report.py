"""How a choice is explained."""

from __future__ import annotations

from shardmesh.parallel.choosing.layout import Cost, Option
from shardmesh.parallel.choosing.search import CLOSE, Search
from shardmesh.parallel.tables import as_bytes, as_seconds


def described(search: Search, ranks: int) -> str:
    """The job that layouts are for."""
    survey, task = search.survey, search.task
    batch = f"{task.rows:,} row{'s' * (task.rows > 1)}" + f" of {survey.length:,} tokens" * (survey.length > 1)
    return f"{ranks:,} x {task.profile.name} and {batch}{' on each rank' * task.local_batches}"


def _figures(cost: Cost) -> str:
    parts = [f"{as_seconds(cost.step)} a step", f"{cost.exposed / cost.step:.0%} of it exposed communication"]
    parts += [f"{cost.idle:.0%} idle"] * bool(cost.idle) + ["limited by the host"] * cost.is_host_bound
    return ", ".join([*parts, f"{as_bytes(cost.peak)} a rank"])


def explained(search: Search, ranks: int, options: list[Option]) -> str:
    """The first of the options, which fits, and why."""
    (best, *others), fitting = options, sum(map(search.fits, options))
    lines = [f"Chose {best.layout} for {described(search, ranks)}.", f"Modelled: {_figures(best.cost)}."]
    why = f"Meshes that fit in {as_bytes(search.task.room)}: {fitting} of {len(options)}."
    if fitting > 1:
        why += f" The next, {others[0].layout}, {_beside(others[0], best)}."
    return "\n".join([*lines, why, *cautions(search, best)])


def _beside(other: Option, best: Option) -> str:
    if (more := other.cost.step / best.cost.step - 1) >= 0.005:
        return f"takes {more:.0%} longer"
    if more > -CLOSE:
        return "is about as fast, and no simpler"
    return "might change the loss" if other.layout.microbatches > 1 else "would put blocks on a slow path"


def cautions(search: Search, option: Option) -> list[str]:
    survey, layout, found = search.survey, option.layout, []
    if layout.microbatches > 1 and search.task.microbatches is None:
        loss = "the loss may not be the whole batch's" if survey.mixes_rows else "a loss_fn of your own must be a mean"
        found.append(f"forward_backward cuts each batch into {layout.microbatches}, so {loss}.")
        found[-1] += " Nothing else fits." if survey.mixes_rows else ""
    mixes_rows = survey.has_batch_norm and layout.shape.shares > 1 and not search.task.local_batches
    if mixes_rows or (survey.mixes_positions and layout.shape.cp > 1):
        found.append("Some blocks will be on a slow path, and may need several times the modelled time and memory.")
    return found


def refused(search: Search, ranks: int, options: list[Option]) -> str:
    """When none of the options fits, or there are none."""
    job, room = described(search, ranks), as_bytes(search.task.room)
    if not options:
        return f"no mesh of {ranks} ranks goes with the options that were given; leave out ep, schedule or stages"
    text = (
        f"no layout fits in {room} for {job}: the smallest, {options[0].layout}, needs {as_bytes(options[0].cost.peak)}"
    )
    if not search.survey.can_cut_rows and search.task.microbatches is None and search.task.rows > 1:
        text += (
            ". Its batch is left whole, since its loss or its shapes may need that; give microbatches= if they do not"
        )
    if (enough := search.enough(ranks)) is None:
        return f"{text}. More GPUs would not do either; use shorter rows, or more memory"
    return f"{text}. {enough.layout.shape.ranks:,} GPUs would do, with {enough.layout}"
