"""How a choice is explained."""

from __future__ import annotations

from shardmesh.parallel.choosing.layout import Cost, Option
from shardmesh.parallel.choosing.search import Search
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
        more = others[0].cost.step / best.cost.step - 1
        how = f"takes {more:.0%} longer" if more >= 0.005 else "is about as fast, and no simpler"
        why += f" The next, {others[0].layout}, {how if more > -0.02 else 'would change the numbers of batch norm'}."
    lines.append(why)
    if best.layout.microbatches > 1:
        lines.append(
            "forward_backward cuts each batch, so batch norm, router losses and paired rows see one part at a time."
        )
    return "\n".join(lines)


def refused(search: Search, ranks: int, options: list[Option]) -> str:
    """When none of the options fits, or there are none."""
    job, room = described(search, ranks), as_bytes(search.task.room)
    if not options:
        return f"no mesh of {ranks} ranks goes with the options that were given; leave out ep, schedule or stages"
    text = (
        f"no layout fits in {room} for {job}: the smallest, {options[0].layout}, needs {as_bytes(options[0].cost.peak)}"
    )
    if (enough := search.enough(ranks)) is None:
        return f"{text}. More GPUs would not do either; use shorter rows, mixed precision or offload_inputs=True"
    return f"{text}. {enough.layout.shape.ranks:,} GPUs would do, with {enough.layout}"
