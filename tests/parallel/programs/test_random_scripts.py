"""Seeded random training scripts under FSDP, tensor parallelism and both, beside the same script on one device."""

import copy
import random
import re

import pytest
import torch
from torch.testing import assert_close

from tests.harness import long, on_mesh
from tests.parallel.fsdp.oracle import share
from tests.parallel.programs.actions import ACTIONS, WEIGHTS, Script, read_gradients, read_weights
from tests.parallel.programs.models import Model, shard_weights, split_layers

LENGTH = 20
# The axes that each way gives to tensor parallelism, and to FSDP.
WAYS = {"fsdp": (None, "all"), "hybrid": (None, ("a", "b")), "tp": ("b", None), "both": ("b", "a")}


def scripts(mesh, way, seed, folder):
    rng, (tensor_axis, data_axes) = random.Random(seed), WAYS[way]
    torch.manual_seed(seed)
    reference = Model(rng)
    model, data = copy.deepcopy(reference), None
    if tensor_axis:
        split_layers(model, mesh[tensor_axis], rng)
    if data_axes:
        data = mesh._flatten("all") if data_axes == "all" else mesh[data_axes]
        shard_weights(model, data, rng)
    cut = (lambda x: share(x, data)) if data else (lambda x: x)
    return Script(model, random.Random(seed), cut, folder), Script(reference, random.Random(seed))


def outcome(action, script):
    """What the action gave, and the kind of error if it raised one."""
    try:
        return action(script), None
    except RuntimeError as error:
        kinds = "modified by an inplace operation|torch.utils.checkpoint"
        if not (found := re.search(kinds, str(error))):
            raise
        return None, found[0]


def run(mesh, way, seed, folder):
    """Returns whether the script ran to its end."""
    parallel, alone = scripts(mesh, way, seed, folder)
    program = [*random.Random(-seed).choices(ACTIONS, WEIGHTS, k=LENGTH), read_gradients, read_weights]
    for at, action in enumerate(program):
        place = f"{way}, seed {seed}, after {' '.join(each.__name__ for each in program[: at + 1])}"
        try:
            (want, wanted_error), (got, error) = outcome(action, alone), outcome(action, parallel)
            if error or wanted_error:
                assert set(mesh.group().exchange(error)) == {error}
                # One device's graph keeps the memory that `.data = ...` replaced. A gathered weight cannot.
                assert error == wanted_error or (error and parallel.has_assigned), (error, wanted_error)
                return False
            if want and "rows" in want:
                want["rows"] = parallel.share(want["rows"])
            assert_close(got, want, rtol=1e-8, atol=1e-9)
        except Exception as failure:
            failure.add_note(place)
            raise
    return True


@pytest.mark.parametrize("first_seed", [0, long(4)])
@pytest.mark.parametrize("way", WAYS)
@on_mesh(a=2, b=2)
def test_some_scripts(mesh, way, first_seed, tmp_path):
    ended = [run(mesh, way, seed, tmp_path / str(seed)) for seed in range(first_seed, first_seed + 4)]
    assert sum(ended) >= 3


@pytest.mark.long
@pytest.mark.parametrize("first_seed", range(100, 1100, 100))
@pytest.mark.parametrize("way", WAYS)
@on_mesh(a=2, b=2, backends=["gloo"], timeout=900)
def test_thousands_of_scripts(mesh, way, first_seed, tmp_path):
    ended = [run(mesh, way, seed, tmp_path / str(seed)) for seed in range(first_seed, first_seed + 100)]
    assert sum(ended) >= 75
