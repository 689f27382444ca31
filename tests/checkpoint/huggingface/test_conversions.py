"""Folders whose tensors transformers converts, in and out on real ranks, against transformers itself."""

import contextlib
import itertools
import logging
import os

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn
from torch.profiler import ProfilerActivity, profile
from transformers import conversion_mapping
from transformers import core_model_loading as ops

from shardmesh.checkpoint import CheckpointError, export_pretrained, load_pretrained
from shardmesh.checkpoint.huggingface import gathering
from shardmesh.dtensor import Owner, Partial, Replicate, Shard, distribute_tensor
from tests.checkpoint.common import assert_same, whole
from tests.harness import on_mesh, seeded


class Config(transformers.PreTrainedConfig):
    num_attention_heads = 2


class Toy(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.layer = nn.Module()
        for seed, (name, shape) in enumerate(config.shapes.items()):
            self.layer.register_parameter(name, nn.Parameter(seeded(*shape, seed=seed)))
        self.post_init()


class Custom(ops.ConversionOps):
    """A conversion that shardmesh cannot have heard of."""

    def __init__(self, forward, backward):
        self.forward, self.backward = forward, backward

    def convert(self, input_dict, target_patterns, **_):
        ((tensor,),) = input_dict.values()
        return {target_patterns[0]: self.forward(tensor)}

    @property
    def reverse_op(self):
        return Custom(self.backward, self.forward)


def padded(x):
    return torch.cat([x, x.new_zeros(3, x.shape[1])])


# The stored names, the model's shapes, and the steps from those to these.
EXPERTS = ["experts.*.gate", "experts.*.up"]
RECIPES = {
    "stacked": (EXPERTS, {"fused": (11, 6, 5)}, [ops.MergeModulelist(0), ops.Concatenate(1)]),
    "few-experts": (EXPERTS[:1], {"down": (2, 5, 3)}, [ops.MergeModulelist(0)]),
    "transposed": (["stored"], {"fused": (3, 5, 5)}, [ops.Transpose(1, 2)]),
    "interleaved": (["stored"], {"gate": (3, 5, 2), "up": (3, 5, 2)}, [ops.Interleave(1), ops.Chunk(1)]),
    "rotary": (
        ["stored"],
        {"query": (12, 5), "key": (12, 5), "value": (12, 5)},
        [ops.Chunk(0), ops.PermuteForRope(permute_layer_names=["query", "key"])],
    ),
    "flattened": (["stored"], {"patches": (5, 12)}, [ops.Conv3dToLinear(2, (1, 2, 3))]),
    "many-to-many": (
        EXPERTS,
        {"text": (3, 6, 5), "vision": (3, 6, 5)},
        [ops.ErnieFuseAndSplitTextVisionExperts(0, 1)],
    ),
    "unknown": (["stored"], {"head": (5, 4)}, [Custom(lambda x: x[:5], padded)]),
}
LAYOUTS = [
    (Shard(0, order=1), Shard(0)),
    (Shard(1), Shard(0)),
    (Replicate(), Shard(1)),
    (Shard(0), Owner(1)),
]


@contextlib.contextmanager
def toy_with(stored, shapes, steps):
    """Gives a function that builds the model, for which transformers has this recipe meanwhile."""
    converter = ops.WeightConverter(list(stored), list(shapes), steps)
    conversion_mapping.register_checkpoint_conversion_mapping("Toy", [converter], overwrite=True)
    with pytest.MonkeyPatch.context() as patch:
        # transformers would wait for the other ranks.
        patch.setattr(torch.distributed, "is_initialized", lambda: False)
        yield lambda: Toy(Config(shapes=shapes))


def sharded(model, mesh, placements, scale=0):
    for name, parameter in list(model.layer.named_parameters()):
        setattr(model.layer, name, nn.Parameter(distribute_tensor(parameter.detach() * scale, mesh, placements)))
    return model


def saved_by_first(mesh, model, folder):
    if mesh.get_rank() == 0:
        model.save_pretrained(folder)
    mesh.group().barrier()


def stored_in(folder):
    files = [safetensors.torch.load_file(path) for path in folder.glob("*.safetensors")]
    return dict(sorted(item for file in files for item in file.items()))


def weights(model):
    return {name: whole(x.detach()).cpu() for name, x in model.named_parameters()}


@pytest.mark.parametrize("recipe", RECIPES)
@on_mesh(a=2, b=2)
def test_each_conversion_loads_and_exports_on_any_layout(mesh, tmp_path, monkeypatch, recipe):
    # Slabs then end inside experts, heads and interleaved pairs.
    monkeypatch.setattr(gathering, "SLAB_BYTES", 112)
    with toy_with(*RECIPES[recipe]) as build:
        saved_by_first(mesh, build(), tmp_path / "in")
        for placements in LAYOUTS:
            load_pretrained(model := sharded(build(), mesh, placements), tmp_path / "in")
            assert_same(weights(model), weights(build()))
            export_pretrained(model, tmp_path / "out", save_original_format=True)
            if mesh.get_rank() == 0:
                assert_same(stored_in(tmp_path / "out"), stored_in(tmp_path / "in"))


@on_mesh(a=2, b=2)
def test_either_form_is_exported_from_slices_of_a_mesh_and_from_pending_sums(mesh, tmp_path):
    with toy_with(*RECIPES["stacked"]) as build:
        want = weights(build().bfloat16())
        for original, place in ((True, (mesh["b"], [Shard(0)])), (False, (mesh, [Partial(), Shard(2)]))):
            model = sharded(build(), *place, scale=1)
            export_pretrained(model, tmp_path, dtype=torch.bfloat16, max_shard_size=200, save_original_format=original)
            assert [x.dtype for x in stored_in(tmp_path).values()] == [torch.bfloat16] * (22 if original else 1)
            with torch.device("cpu"):
                assert_same(weights(Toy.from_pretrained(tmp_path).bfloat16()), want)
            load_pretrained(again := sharded(build().bfloat16(), mesh, LAYOUTS[1]), tmp_path)
            assert_same(weights(again), want)


def most_held(work):
    """The most bytes of tensors that `work` has made and not yet freed."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(
        itertools.accumulate((event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())), initial=0)
    )


@pytest.mark.parametrize("original", [True, False], ids=["each-expert", "one-stack"])
@on_mesh(ep=4, backends=("gloo",))
def test_a_rank_reads_and_holds_only_its_share_of_the_experts(mesh, tmp_path, monkeypatch, original):
    shape = (32, 64, 128)
    expert, share = 64 * 128 * 4, 8 * 64 * 128 * 4
    monkeypatch.setattr(gathering, "SLAB_BYTES", expert)
    with toy_with(EXPERTS, {"fused": shape}, RECIPES["stacked"][2]) as build:
        model = sharded(build(), mesh, [Shard(0)], scale=1)
        held = most_held(lambda: export_pretrained(model, tmp_path, save_original_format=original))
        assert 0 < held < share
        model, counts, preadv = sharded(build(), mesh, [Shard(0)]), [], os.preadv
        monkeypatch.setattr(os, "preadv", lambda *args: counts.append(preadv(*args)) or counts[-1])
        assert most_held(lambda: load_pretrained(model, tmp_path)) < expert
        header = (tmp_path / "model.safetensors").stat().st_size - 4 * share
        assert 0 <= sum(counts) - share - header < 100
        assert_same(weights(model), weights(build()))


@on_mesh(dp=2)
def test_a_conversion_that_computes_is_refused_on_every_rank(mesh, tmp_path, monkeypatch):
    scaled, warned = [Custom(lambda x: x * 2, lambda x: x / 2)], []
    monkeypatch.setattr(logging.getLogger("shardmesh.checkpoint"), "warning", lambda *args: warned.append(args))
    with toy_with(["stored"], {"head": (4, 4)}, scaled) as build:
        saved_by_first(mesh, build(), tmp_path / "in")
        model = sharded(build(), mesh, [Shard(0)], scale=3)
        with pytest.raises(CheckpointError, match=r"'layer\.head' from 'layer\.stored' by Custom.* streamed .*mul"):
            load_pretrained(model, tmp_path / "in")
        export_pretrained(model, tmp_path / "out", save_original_format=True)
        assert len(warned) == (mesh.get_rank() == 0)
        assert_same(stored_in(tmp_path / "out"), {"layer.head": weights(build())["layer.head"] * 3})
    with toy_with(["head"], {"head": (4, 4)}, scaled), pytest.raises(CheckpointError, match="its own save_pretrained"):
        export_pretrained(model, tmp_path / "never")
    assert not (tmp_path / "never").exists()


def test_no_form_is_exported_that_from_pretrained_would_open_with_other_weights(tmp_path):
    own_names = toy_with(["head"], {"head": (4, 4)}, [ops.Transpose(0, 1)])
    with own_names as build, pytest.raises(CheckpointError, match=r"convert 'layer\.head' again; pass save_original"):
        export_pretrained(build(), tmp_path, save_original_format=False)
    with toy_with(["stored"], {"head": (4, 4)}, [Custom(torch.t, torch.clone)]) as build:
        export_pretrained(build(), tmp_path, save_original_format=True)
        assert_same(stored_in(tmp_path), weights(build()))


def test_the_default_is_the_models_own_names_wherever_those_open(tmp_path):
    with toy_with(*RECIPES["stacked"]) as build:
        export_pretrained(build(), tmp_path)
        assert_same(stored_in(tmp_path), weights(build()))
    with toy_with(["head"], {"head": (4, 4)}, [ops.Transpose(0, 1)]) as build:
        export_pretrained(build(), tmp_path)
        assert_same(stored_in(tmp_path), {"layer.head": weights(build())["layer.head"].t().contiguous()})


def test_a_stored_tensor_that_is_padded_on_load_leaves_zeros(tmp_path):
    with toy_with(["stored"], {"head": (5, 4)}, [Custom(padded, lambda x: x[:2])]) as build:
        build().save_pretrained(tmp_path)
        load_pretrained(model := build(), tmp_path)
        assert_same(model.layer.head.detach(), padded(build().layer.head.detach()[:2]))


@pytest.mark.parametrize(
    ("lost", "message"),
    [(["3.gate"], r"experts\.0\.up' does not have the shape"), (["3.gate", "3.up"], r"and \(10, 6, 5\) in model")],
)
def test_a_folder_that_lacks_an_expert_is_refused(tmp_path, lost, message):
    with toy_with(*RECIPES["stacked"]) as build:
        build().save_pretrained(tmp_path)
        kept = {name: x.clone() for name, x in stored_in(tmp_path).items() if name.split(".", 2)[2] not in lost}
        safetensors.torch.save_file(kept, tmp_path / "model.safetensors")
        with pytest.raises(CheckpointError, match=message):
            load_pretrained(build(), tmp_path)
