"""Objects in a state: the order in which `Stateful` ones are called, and dataclasses."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

from shardmesh.checkpoint import Checkpointer, CheckpointError, async_save, load, save
from shardmesh.checkpoint.state.stateful import common_order
from shardmesh.dtensor import DTensor, Partial
from shardmesh.parallel import fully_shard
from tests.checkpoint.common import assert_same, mlp, train, whole
from tests.harness import on_mesh, on_ranks, seeded


class Box:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Summed:
    """Sums its number over the ranks, both when it is saved and when it is loaded."""

    def __init__(self, group, number):
        self.group, self.number = group, number

    def _sum(self, number):
        self.group.all_reduce(total := torch.tensor(float(number)))
        return total.item()

    def state_dict(self):
        return {"sum": self._sum(self.number)}

    def load_state_dict(self, state):
        self.number = self._sum(state["sum"])


@on_ranks(2)
def test_objects_that_communicate_are_called_in_one_order_at_any_depth(group, tmp_path):
    def own_order(**items):
        return dict(reversed(items.items())) if group.rank else items

    for saver in (save, lambda *args, **named: async_save(*args, **named).result()):
        a, b, c, d, e = sums = [Summed(group, 10**power) for power in range(5)]
        state = own_order(a=a, inner=own_order(b=b, c=[c]), box=Box(own_order(d=d, e=e)))
        state[f"only{group.rank}"] = Box({"rank": group.rank})
        saver(state, checkpoint_id=tmp_path)
        load(state, checkpoint_id=tmp_path)
        assert [each.number for each in sums] == [4, 40, 400, 4000, 40000]


@on_ranks(2)
def test_an_object_that_fails_on_one_rank_leaves_no_other_rank_waiting(group, tmp_path):
    save({"box": Box({"n": 1}), "sum": Summed(group, 1)}, checkpoint_id=tmp_path)
    for method in ("state_dict", "load_state_dict"):
        box = Box({"n": 1})
        if group.rank:
            setattr(box, method, lambda *_: 1 / 0)
        with pytest.raises(CheckpointError, match="rank 1: ZeroDivisionError"):
            load({"box": box, "sum": Summed(group, 1)}, checkpoint_id=tmp_path)


@on_mesh(dp=2)
def test_pending_sums_are_settled_in_one_order(mesh, tmp_path):
    sums = {name: DTensor.from_local(torch.full((2,), n), mesh, [Partial()]) for name, n in (("a", 1.0), ("b", 10.0))}
    save(dict(reversed(sums.items())) if mesh.get_rank() else sums, checkpoint_id=tmp_path)
    load(back := {"a": torch.zeros(2), "b": torch.zeros(2)}, checkpoint_id=tmp_path)
    assert [back["a"].tolist(), back["b"].tolist()] == [[2, 2], [20, 20]]


def test_the_common_order_keeps_each_rank_s_own_unless_they_contradict():
    assert common_order([["z", "optim"], ["y", "optim"], ["y", "z"]]) == ["y", "z", "optim"]
    assert common_order([["b", "a"], ["c", "a", "b"]]) == ["b", "a", "c"]


def test_an_object_sees_what_comes_before_it_in_the_state_as_loaded(tmp_path):
    save({"sizes": {"n": 3}, "z": Box({"n": 1}), "a": Box({"n": 2})}, checkpoint_id=tmp_path)
    state, seen = {"sizes": {"n": 0}, "z": Box({"n": 0}), "a": Box({"n": 0})}, []
    state["a"].load_state_dict = lambda _: seen.extend([state["sizes"]["n"], state["z"].state["n"]])
    load(state, checkpoint_id=tmp_path)
    assert seen == [3, 1]


@dataclasses.dataclass(frozen=True, slots=True)
class Score:
    step: int = 0
    loss: float = 0.0


@dataclasses.dataclass
class Nothing:
    pass


@dataclasses.dataclass
class Run:
    model: torch.nn.Module
    average: torch.Tensor
    last: Score = Score()
    best: Score | None = None
    history: list[Score] = dataclasses.field(default_factory=list)
    by_task: dict[str, tuple[Score, ...]] = dataclasses.field(default_factory=dict)
    nothing: Nothing = dataclasses.field(default_factory=Nothing)


def test_dataclasses_come_back_nested_frozen_and_where_annotations_put_them(tmp_path):
    scores = [Score(step, 1 / step) for step in (1, 2, 3)]
    run = Run(mlp(), torch.ones(3), scores[2], scores[1], scores, {"qa": (scores[0],)})
    save({"run": run, "score": scores[0], "box": Box({"score": scores[1]})}, checkpoint_id=tmp_path)
    fresh = Run(model := mlp(seed=1), average := torch.zeros(3))
    state = {"run": fresh, "score": Score(), "box": Box({"score": Score()})}
    load(state, checkpoint_id=tmp_path)
    assert state["run"] is fresh and fresh.model is model and fresh.average is average and average.all()
    assert_same(model.state_dict(), run.model.state_dict())
    assert dataclasses.replace(fresh, model=None, average=None) == dataclasses.replace(run, model=None, average=None)
    assert (state["score"], state["box"].state["score"], Run.last) == (scores[0], scores[1], Score())


@on_mesh(dp=2)
def test_a_dataclass_of_sharded_and_per_rank_state_resumes_as_on_one_device(mesh, tmp_path):
    def start(model, **scores):
        return {"run": Run(model, torch.zeros(3), **scores), "optim": torch.optim.Adam(model.parameters())}

    batches, own = seeded(3, 4, 6), Score(mesh.get_rank())
    reference, first = start(mlp()), start(fully_shard(mlp(), mesh=mesh), best=own)
    train(reference["run"].model, reference["optim"], batches)
    train(first["run"].model, first["optim"], batches[:2])
    with Checkpointer(tmp_path, first) as checkpointer:
        checkpointer.save(2)
    with Checkpointer(tmp_path, second := start(fully_shard(mlp(seed=1), mesh=mesh))) as checkpointer:
        train(second["run"].model, second["optim"], batches[checkpointer.resume() :])
    assert second["run"].best == own
    assert_close([whole(p) for p in second["run"].model.parameters()], list(reference["run"].model.parameters()))


def test_a_dataclass_must_have_the_fields_that_were_saved(tmp_path):
    save({"score": {"step": 1, "accuracy": 0.5}}, checkpoint_id=tmp_path)
    with pytest.raises(CheckpointError, match=r"lacks 'score\.loss'"):
        load({"score": Score()}, checkpoint_id=tmp_path)
    load(state := {"score": Score()}, checkpoint_id=tmp_path, strict=False)
    assert state["score"] == Score(step=1)


def test_objects_that_contain_themselves_are_refused(tmp_path):
    run, box = Run(mlp(), torch.ones(1)), Box({})
    run.best, box.state["self"] = run, box
    for looped in (run, box):
        with pytest.raises(CheckpointError, match="contains itself"):
            save({"looped": looped}, checkpoint_id=tmp_path)
