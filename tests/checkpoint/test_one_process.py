"""What a state may hold, and how it is matched with a checkpoint, in a process that is in no job."""

import collections
import io
import pathlib
import random
import re

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from shardmesh import collectives
from shardmesh.checkpoint import CheckpointError, Stateful, async_save, load, save
from shardmesh.checkpoint.format.dtypes import DTYPES
from tests.checkpoint.common import assert_same, contents, data_files, index_of, mlp
from tests.harness import seeded

VALUES = [
    None,
    True,
    -(2**100),
    0.1,
    -0.0,
    float("inf"),
    float("nan"),
    1 + 2j,
    'é\n"\U0001f600',
    b"\x00\xff",
    [],
    {},
    (),
    (0.9, [1, (2,)]),
    {3, "a", (1, 2)},
    frozenset([1]),
    {1: "a", (2, 3): {"float": "nan"}},
    collections.Counter({30: 1, 80: 2}),
    collections.Counter("abb"),
    collections.deque([1, 2], maxlen=5),
    range(1, 9, 2),
    torch.bfloat16,
    torch.device("cuda:1"),
    torch.Size([2, 3]),
    pathlib.Path("data/a.txt"),
    np.float32(0.1),
    np.float64(0.1),
    np.arange(6, dtype=">i2").reshape(2, 3).T,
    np.array(3.0),
    np.random.RandomState(0).get_state(),
    np.random.default_rng(0).bit_generator.state,
    random.Random(0).getstate(),
]


def test_plain_values_come_back_with_their_types(tmp_path):
    state = {f"value{number}": value for number, value in enumerate(VALUES)}
    save(state, checkpoint_id=tmp_path)
    back = dict.fromkeys(state, "something else")
    load(back, checkpoint_id=tmp_path)
    assert_same(back, state)
    assert [type(value) for value in back.values()] == [type(value) for value in VALUES]
    assert not collectives.is_initialized()


def test_a_stream_of_bytes_comes_back(tmp_path):
    save({"stream": io.BytesIO(b"abc")}, checkpoint_id=tmp_path)
    back = {"stream": io.BytesIO()}
    load(back, checkpoint_id=tmp_path)
    assert back["stream"].read() == b"abc"


@pytest.mark.parametrize("saver", [save, lambda *args, **named: async_save(*args, **named).result()])
def test_every_dtype_keeps_its_bits_in_any_strides(tmp_path, saver):
    def filled(dtype, seed):
        raw = torch.randint(
            2 if dtype == torch.bool else 256, (5, 3 * dtype.itemsize), dtype=torch.uint8, generator=seed
        )
        return raw.view(dtype)

    seed = torch.Generator().manual_seed(0)
    state = {name: filled(dtype, seed) for name, dtype in DTYPES.items()}
    saver({"rows": state, "columns": {name: tensor.t() for name, tensor in state.items()}}, checkpoint_id=tmp_path)
    back = {part: {name: filled(dtype, seed) for name, dtype in DTYPES.items()} for part in ("rows", "columns")}
    load({"rows": back["rows"], "columns": {k: v.t() for k, v in back["columns"].items()}}, checkpoint_id=tmp_path)
    assert_same(back, {"rows": state, "columns": state})


def test_odd_tensors_come_back(tmp_path):
    state = {
        "scalar": torch.tensor(3.5),
        "empty": torch.zeros(0, 4),
        "also empty": torch.zeros(0, 4),
        "expanded": torch.arange(3).expand(4, 3),
        "strided": seeded(9, 8)[1::2, ::3],
        "channels_last": seeded(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "parameter": nn.Parameter(seeded(3)),
        "key@0/with odd.characters é": seeded(1),
    }
    conjugate = seeded(4, dtype=torch.complex64).conj()
    save({**state, "conjugate": conjugate}, checkpoint_id=tmp_path)
    back = {}
    load(back, checkpoint_id=tmp_path)
    assert_same(back, {**state, "conjugate": conjugate.resolve_conj()})


def test_tensors_larger_than_a_slab_load_directly_and_through_staging(tmp_path):
    large = torch.arange(3 * 1_000_003, dtype=torch.int64).view(3, -1)
    save({"rows": large, "columns": large.t()}, checkpoint_id=tmp_path)
    back = {
        "rows": torch.zeros(1_000_003, 3, dtype=torch.int64).t(),
        "columns": torch.zeros_like(large.t().contiguous()),
    }
    load(back, checkpoint_id=tmp_path)
    assert torch.equal(back["rows"], large) and torch.equal(back["columns"], large.t())


def test_an_empty_dict_takes_the_whole_checkpoint_with_its_structure_and_ties(tmp_path):
    tied = seeded(4, 2)
    state = {"z": {"a.b": tied, 7: [seeded(2), 3, (seeded(1), "x")]}, "tied": tied.detach(), "step": 5}
    save(state, checkpoint_id=tmp_path)
    back = {}
    load(back, checkpoint_id=tmp_path)
    assert_same(back, state)
    assert back["tied"] is back["z"]["a.b"]


def test_data_files_open_with_the_safetensors_library(tmp_path):
    weight = seeded(4, 3)
    save({"half": seeded(3, dtype=torch.bfloat16), "w": weight, "tied": weight, "n": 1}, checkpoint_id=tmp_path)
    (file,) = data_files(tmp_path)
    found = safetensors.torch.load_file(file)
    assert set(found) == {"w@0,0", "half@0", "n@", "checksums"}
    assert torch.equal(found["w@0,0"], weight)
    assert {"path": ["tied"], "same_as": "w"} in index_of(tmp_path)["entries"]


class Loader:
    """Hands out its own containers, and clears them when it is loaded."""

    def __init__(self):
        self.state = {"position": 0, "buffer": None, "seen": {}}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state.clear()
        self.state.update(state)


def test_stateful_objects_and_generators_are_restored_at_any_depth(tmp_path):
    loader, model, generator = Loader(), mlp(), torch.Generator().manual_seed(3)
    loader.state = {"position": 7, "buffer": [seeded(3), seeded(2)], "seen": {"a": 1}}
    assert isinstance(loader, Stateful)
    save({"data": [loader], "model": model, "generator": generator}, checkpoint_id=tmp_path)
    fresh = {"data": [Loader()], "model": mlp(seed=1), "generator": torch.Generator()}
    objects = dict(fresh)
    load(fresh, checkpoint_id=tmp_path)
    assert all(fresh[name] is objects[name] for name in fresh)
    assert_same(fresh["data"][0].state, loader.state)
    assert_same(fresh["model"].state_dict(), model.state_dict())
    assert torch.equal(torch.rand(3, generator=fresh["generator"]), torch.rand(3, generator=generator))


def test_loading_tells_autograd_that_a_tensor_changed(tmp_path):
    weight = seeded(3).requires_grad_()
    save({"w": weight + 1}, checkpoint_id=tmp_path)
    loss = weight.square().sum()
    load({"w": weight}, checkpoint_id=tmp_path)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def saved_pair(folder):
    save({"model": {"a": torch.ones(2, 3), "b": torch.ones(4, dtype=torch.int64)}, "step": 3}, checkpoint_id=folder)


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ({"b": torch.zeros(4).long(), "bb": torch.zeros(1)}, r"lacks 'model.bb'"),
        ({"b": torch.zeros(4).long(), "count": 0}, r"lacks 'model.count'"),
        ({}, r"it has 'model.b', which the state lacks"),
        ({"b": torch.zeros(5).long()}, r"'model.b' has shape \(5,\) here, and \(4,\) in data-.*safetensors"),
        ({"b": torch.zeros(4).int()}, r"'model.b' has dtype torch.int32 here, and torch.int64"),
        ({"b": torch.zeros(4)}, r"'model.b' has dtype torch.float32 here"),
        ({"b": torch.zeros(4, device="meta")}, r"'model.b' is on the meta device"),
        ({"b": torch.zeros(1).long().expand(4)}, r"cannot load into 'model.b'"),
    ],
)
def test_a_state_that_does_not_fit_is_refused_before_anything_changes(tmp_path, others, message):
    saved_pair(tmp_path)
    state = {"model": {"a": torch.zeros(2, 3), **others}, "step": 0}
    with pytest.raises(CheckpointError, match=message):
        load(state, checkpoint_id=tmp_path)
    assert not state["model"]["a"].any() and state["step"] == 0


def test_whole_parts_may_be_left_out_but_not_keys_of_a_flat_state(tmp_path):
    save(
        {"model": {"w": torch.ones(2)}, "optim": {"m": torch.ones(2)}, "a": torch.ones(1), "b": 2},
        checkpoint_id=tmp_path,
    )
    part = {"model": {"w": torch.zeros(2)}}
    load(part, checkpoint_id=tmp_path)
    assert part["model"]["w"].all()
    with pytest.raises(CheckpointError, match="it has 'b', which the state lacks"):
        load({"a": torch.zeros(1)}, checkpoint_id=tmp_path)


def test_a_lenient_load_passes_over_unmatched_keys_but_not_over_all(tmp_path):
    saved_pair(tmp_path)
    state = {"model": {"a": torch.zeros(2, 3, dtype=torch.bfloat16), "new": torch.zeros(2)}, "epoch": 9}
    load(state, checkpoint_id=tmp_path, strict=False)
    assert_same(state, {"model": {"a": torch.ones(2, 3).bfloat16(), "new": torch.zeros(2)}, "epoch": 9})
    with pytest.raises(CheckpointError, match="none of the state's keys, such as 'a'"):
        load({"a": torch.zeros(2, 3)}, checkpoint_id=tmp_path, strict=False)


def test_untied_weights_do_not_load_into_a_tied_model(tmp_path):
    tied = torch.zeros(3)
    save({"a": seeded(3), "b": seeded(3)}, checkpoint_id=tmp_path)
    load({"a": tied, "b": tied}, checkpoint_id=tmp_path)
    assert torch.equal(tied, seeded(3))
    save({"a": seeded(3), "b": seeded(3, seed=1)}, checkpoint_id=tmp_path)
    with pytest.raises(CheckpointError, match="'a' and 'b' are one tied tensor here"):
        load({"a": tied, "b": tied}, checkpoint_id=tmp_path)


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def cyclic():
    items = []
    items += [items, items]
    return items


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"a": {"b": object()}}, "cannot save 'a.b': a builtins.object cannot be stored without pickle"),
        ({"a": np.array([object()])}, "cannot save 'a'"),
        ({"a": collections.namedtuple("Pair", "x y")(1, 2)}, "Pair cannot be stored"),
        ({"a.b": 1, "a": {"b": 2}}, "both have the key 'a.b'"),
        ({"a": {(1, 2): torch.ones(1)}}, "'a' has the key (1, 2)"),
        ({"a": torch.ones(2, device="meta")}, "'a' is on the meta device"),
        ({"a": torch.ones(2).to_sparse()}, "'a' is sparse"),
        ({"a": nn.LazyLinear(2)}, "'a.weight' belongs to a lazy module"),
        ({"a": cyclic()}, "contains itself"),
        (nested(70), "nested more than 64 deep"),
        ([torch.ones(1)], "must be a dict"),
    ],
)
def test_what_cannot_be_saved_is_named_and_the_old_checkpoint_stays(tmp_path, state, message):
    saved_pair(tmp_path)
    before = contents(tmp_path)
    for saver in (save, async_save):
        with pytest.raises(CheckpointError, match=re.escape(message)):
            saver(state, checkpoint_id=tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        (save, {"planner": 1}),
        (save, {"storage_writer": 1}),
        (save, {"use_collectives": False}),
        (async_save, {"async_stager": 1}),
        (async_save, {"async_checkpointer_type": "process"}),
        (load, {"storage_reader": 1}),
    ],
)
def test_arguments_that_cannot_be_honoured_are_named(tmp_path, function, argument):
    with pytest.raises(NotImplementedError, match=next(iter(argument))):
        function({}, checkpoint_id=tmp_path, **argument)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (None, "empty or does not exist"),
        (".metadata", "shardmesh checkpoint convert"),
        ("model.safetensors", "load_pretrained"),
        ("data-0123456789abcdef-00000.safetensors", "never finished"),
        ("step-1/shardmesh.index.json", "such as .*step-1"),
    ],
)
def test_a_folder_with_no_checkpoint_says_what_it_seems_to_be(tmp_path, file, message):
    if file:
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).touch()
    with pytest.raises(CheckpointError, match=message):
        load({}, checkpoint_id=tmp_path)


def test_saving_again_removes_only_the_files_of_earlier_saves(tmp_path):
    for name in ("notes.txt", "data-mine.safetensors", "data-0123456789abcdef-00007.safetensors"):
        (tmp_path / name).write_text("x")
    saved_pair(tmp_path)
    first = set(contents(tmp_path))
    saved_pair(tmp_path)
    kept = {"notes.txt", "data-mine.safetensors", "shardmesh.index.json"}
    assert first & set(contents(tmp_path)) == kept and len(first) == len(contents(tmp_path)) == 4


def test_a_dry_job_cannot_save(tmp_path):
    collectives.init(backend="dry", rank=0, world_size=4)
    with pytest.raises(CheckpointError, match="dry back end"):
        save({"a": 1}, checkpoint_id=tmp_path)


def test_keys_that_start_alike_are_told_apart(tmp_path):
    state = {"loss": 1.0, "loss.mean": 2.0, "seen": {"a": 1}, "seen.count": torch.ones(2)}
    save(state, checkpoint_id=tmp_path)
    for back in ({}, {"loss": 0.0, "loss.mean": 0.0, "seen": {}, "seen.count": torch.zeros(2)}):
        load(back, checkpoint_id=tmp_path)
        assert_same(back, state)


def test_the_caller_s_own_containers_are_refilled(tmp_path):
    state = {"losses": [1.5], "done": {1}, "counts": collections.defaultdict(int, a=2), "x": [1], "y": [2]}
    save(state, checkpoint_id=tmp_path)
    shared = []
    back = {"losses": [], "done": set(), "counts": collections.defaultdict(int), "x": shared, "y": shared}
    own = dict(back)
    load(back, checkpoint_id=tmp_path)
    assert_same(back, state)
    assert all(back[key] is own[key] for key in ("losses", "done", "counts"))


def test_a_stateful_s_plain_values_may_gain_keys_but_not_lack_them(tmp_path):
    loader, fresh = Loader(), Loader()
    loader.state |= {"epoch": 2, "seen": {"b": 1}}
    fresh.state["seen"] = collections.defaultdict(int, a=0)
    save({"data": loader}, checkpoint_id=tmp_path)
    load({"data": fresh}, checkpoint_id=tmp_path)
    assert fresh.state == loader.state
    fresh.state["new"] = 0
    with pytest.raises(CheckpointError, match=r"lacks 'data\.new'"):
        load({"data": fresh}, checkpoint_id=tmp_path)


def test_a_compiled_module_and_a_plain_one_load_each_other_s_checkpoints(tmp_path):
    plain, compiled = mlp(), torch.compile(mlp(seed=1))
    for source, target in ((plain, compiled), (compiled, mlp(seed=2))):
        save({"model": source}, checkpoint_id=tmp_path)
        load({"model": target}, checkpoint_id=tmp_path)
        assert_same(list(target.parameters()), list(plain.parameters()))


def test_a_url_that_pathlib_mangled_is_not_taken_for_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CheckpointError, match="lost a slash"):
        save({"a": 1}, checkpoint_id=pathlib.Path("s3://bucket") / "run")
    assert not list(tmp_path.iterdir())


def test_other_file_systems_of_fsspec_work(tmp_path):
    for url in (f"memory://{tmp_path}", f"file://{tmp_path}"):
        for version in (1, 2):
            save({"w": seeded(3, seed=version)}, checkpoint_id=url)
        back = {}
        load(back, checkpoint_id=url)
        assert_same(back, {"w": seeded(3, seed=2)})
    assert len(contents(tmp_path)) == 2
