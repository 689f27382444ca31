"""Buffers that no state dict holds, in models that were built on the meta device."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from shardmesh.checkpoint import (
    Checkpointer,
    CheckpointError,
    export_pretrained,
    get_model_state_dict,
    load,
    load_pretrained,
    save,
    set_model_state_dict,
)
from shardmesh.parallel import fully_shard
from tests.checkpoint.common import assert_same
from tests.checkpoint.huggingface.test_pretrained import build, everything, logits
from tests.harness import on_mesh, seeded


def tables():
    return {"angles": torch.arange(4.0).cos(), "places": torch.arange(4), "mask": torch.arange(4) < 2}


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        for name, values in tables().items():
            self.register_buffer(name, values, persistent=False)


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.tables = nn.Linear(4, 4), Tables()

    def forward(self, x):
        return (self.linear(x) * self.tables.angles)[:, self.tables.places] * self.tables.mask


class Resettable(Bare):
    """Sets a child's buffers, and its weights too, in each way that an initializer might."""

    def reset_parameters(self):
        self.linear.weight = nn.Parameter(torch.randn(4, 4))
        nn.init.normal_(self.linear.bias)
        self.tables.angles = tables()["angles"]
        self.tables.places.copy_(tables()["places"])
        self.tables.mask.data = tables()["mask"]


class InPlace(Bare):
    def reset_parameters(self):
        self.linear.reset_parameters()
        set_tables(self)


def set_tables(model):
    for name, values in tables().items():
        getattr(model.tables, name).copy_(values)


class Random(Resettable):
    def reset_parameters(self):
        super().reset_parameters()
        self.tables.angles.normal_()


def on_meta(kind):
    with torch.device("meta"):
        return kind()


def emptied(kind):
    return on_meta(kind).to_empty(device=torch.get_default_device())


def resume(model, folder):
    with Checkpointer(folder, {"model": model}) as checkpointer:
        checkpointer.resume()


def set_whole(model, folder):
    load(state := {"model": {}}, checkpoint_id=folder / "step-00000001", no_dist=True)
    set_model_state_dict(model, state["model"])


WAYS = {
    "module": lambda model, folder: load({"model": model}, checkpoint_id=folder / "step-00000001"),
    "state_dict": lambda model, folder: load({"model": model.state_dict()}, checkpoint_id=folder / "step-00000001"),
    "named": lambda model, folder: load({"model": get_model_state_dict(model)}, checkpoint_id=folder / "step-00000001"),
    "resume": resume,
    "set": set_whole,
}


def saved(model, folder):
    with Checkpointer(folder, {"model": model}) as checkpointer:
        checkpointer.save(1)
    return model


@on_mesh(dp=2)
def test_a_sharded_transformers_model_computes_its_buffers_however_it_is_loaded(mesh, tmp_path):
    reference = saved(build("Gemma3ForCausalLM"), tmp_path)
    for name, way in (*WAYS.items(), ("still on meta", set_whole)):
        model = fully_shard(build("Gemma3ForCausalLM", "meta"), mesh=mesh)
        way(model.to_empty(device=mesh.device) if name in WAYS else model, tmp_path)
        assert_same(everything(model), everything(reference), name)
        assert_close(logits(model), logits(reference))


@pytest.mark.parametrize("way", WAYS)
def test_reset_parameters_gives_the_buffers_and_changes_nothing_else(tmp_path, way):
    reference, model = saved(Resettable(), tmp_path), emptied(Resettable)
    weight, generator = model.linear.weight, torch.get_rng_state()
    WAYS[way](model, tmp_path)
    assert_same(everything(model), everything(reference))
    assert model.linear.weight is weight and torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("kind", "named"), [(Bare, "'tables.angles', 'tables.places', 'tables.mask'"), (Random, "'tables.angles'")]
)
def test_buffers_that_cannot_be_computed_are_named(tmp_path, way, kind, named):
    saved(kind(), tmp_path)
    with pytest.warns(UserWarning, match=f"buffers {named} have no values"):
        WAYS[way](model := emptied(kind), tmp_path)
    for each in (copy.deepcopy(model), model):
        with pytest.raises(CheckpointError, match=f"buffers {named} have no values"):
            each(seeded(2, 4))


@on_mesh(dp=2)
def test_a_sharded_model_of_one_s_own_gets_its_buffers_from_its_initializer_or_after_the_load(mesh, tmp_path):
    torch.manual_seed(0)
    reference, batch = saved(Bare(), tmp_path), seeded(2, 4)
    export_pretrained(reference, tmp_path / "folder")
    for way in (*WAYS.values(), lambda model, folder: load_pretrained(model, folder / "folder")):
        able, unable = (fully_shard(on_meta(kind), mesh=mesh).to_empty(device=mesh.device) for kind in (InPlace, Bare))
        way(able, tmp_path)
        with pytest.warns(UserWarning, match="have no values"):
            way(unable, tmp_path)
        with pytest.raises(CheckpointError, match="set them before the first forward"):
            unable(batch)
        set_tables(unable)
        assert_close([able(batch), unable(batch)], [reference(batch)] * 2)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("make", [Bare, Resettable, lambda: emptied(Bare), lambda: emptied(Resettable)])
def test_buffers_that_the_program_has_set_keep_their_values(tmp_path, way, make):
    saved(Bare(), tmp_path)
    model = make()
    model.tables.angles.data.fill_(2)
    model.tables.places = torch.zeros(4, dtype=torch.int64)
    model.tables.mask.fill_(True)
    WAYS[way](model.double(), tmp_path)
    assert [buffer.tolist() for buffer in model.buffers()] == [[2] * 4, [0] * 4, [True] * 4]


def test_a_model_is_followed_through_copies_conversions_and_to_empty_by_parts(tmp_path):
    reference = saved(Resettable(), tmp_path).double()
    WAYS["module"](model := copy.deepcopy(emptied(Resettable)).double(), tmp_path)
    assert_same(everything(model), everything(reference))
    model = on_meta(Resettable).apply(lambda part: part.to_empty(device="cpu", recurse=False))
    WAYS["state_dict"](model.double(), tmp_path)
    assert_same(everything(model), everything(reference))


def test_a_part_that_was_not_loaded_is_left_to_the_program(tmp_path):
    save({"first": (reference := Resettable())}, checkpoint_id=tmp_path)
    model = emptied(lambda: nn.Sequential(Resettable(), Bare()))
    load({"first": model[0]}, checkpoint_id=tmp_path)
    assert_same(everything(model[0]), everything(reference))


def test_a_buffer_that_cannot_be_computed_stays_on_meta_with_a_warning():
    with pytest.warns(UserWarning, match="have no values"):
        set_model_state_dict(model := on_meta(Bare), Bare().state_dict())
    assert model.tables.angles.is_meta and not model.linear.weight.is_meta
