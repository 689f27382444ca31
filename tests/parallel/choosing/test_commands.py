"""`shardmesh plan` and `shardmesh measure`."""

import json
import sys

import pytest
import torch
from transformers import LlamaConfig

from shardmesh import collectives, dtensor, parallel
from shardmesh.launch.cli import main
from tests.parallel.choosing.support import SIZES, ids, large

FACTORY = """
import torch
from torch import nn

print("a factory may print")

def tower():
    return nn.Sequential(*(nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)) for _ in range(4)))

def with_a_batch():
    return tower(), (torch.ones(2, 196, 512),)

def failing():
    1 / 0

def nothing():
    pass
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    LlamaConfig(num_hidden_layers=2, architectures=["LlamaForCausalLM"], **SIZES).save_pretrained("llama $1$")
    (tmp_path / "own_models.py").write_text(FACTORY)
    yield tmp_path
    sys.modules.pop("own_models", None)
    collectives.shutdown()


def plan(capsys, model, *flags, status=0):
    assert main(["plan", model, *flags]) == status
    return capsys.readouterr()


def test_a_folder_gives_a_table_with_a_line_of_code_for_each_and_a_plot(capsys, folder):
    flags = "--gpus", "16", "--tokens", "2048", "--batch", "64", "--top", "3", "--plot", "plan.png"
    title, _, head, *rest = plan(capsys, "llama $1$", *flags).out.splitlines()
    assert title.startswith("llama $1$ on 16 x H100 and 64 rows of 2,048 tokens. All figures are modelled")
    assert head.split() == ["layout", "step", "tokens/s", "MFU", "exposed", "idle", "memory"]
    assert [line[:14] for line in rest[4:]] == [f"{at}  parallelize" for at in (1, 2, 3)]
    assert (folder / "plan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_each_line_of_code_makes_its_layout(capsys, kind):
    large(kind).config.save_pretrained(kind)
    flags = "--gpus", "4", "--tokens", "1024", "--batch", "16", "--json", "--top", "99"
    for row in json.loads(plan(capsys, kind, *flags).out)["layouts"]:
        collectives.init("dry", rank=0, world_size=4)
        names = vars(dtensor) | vars(parallel) | {"torch": torch, "model": large(kind), "batch": ids(2, 16)}
        made = parallel.plan_of(eval(row["code"].replace('"cuda"', '"cpu"'), names))
        sizes = dict(zip(made.mesh.mesh_dim_names, made.mesh.shape, strict=True))
        assert (sizes, made.microbatches) == ({"dp": 1} | row["mesh"], row["microbatches"])
        assert bool(made.experts) == (kind == "mixtral")
        collectives.shutdown()


@pytest.mark.parametrize("name", ["own_models.py:with_a_batch", "own_models:with_a_batch"])
def test_a_factory_gives_json_and_nothing_else(capsys, name):
    found = json.loads(plan(capsys, name, "--gpus", "4", "--batch", "4096", "--json", "--profile", "A100").out)
    best, *others = found["layouts"]
    assert (found["profile"], found["is_measured"], found["problem"]) == ("A100", False, None)
    assert best["fits"] and best["peak"] < found["room"] and all(best["step"] < 1.02 * x["step"] for x in others)


def test_a_job_that_does_not_fit_fails_and_says_what_would_do(capsys):
    flags = "--gpus", "1", "--batch", "64", "--memory-limit", "0.1"
    printed = plan(capsys, "own_models.py:with_a_batch", *flags, status=1)
    assert "does not fit" in printed.out and "GPUs would do" in printed.err


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ("own_models.py --tokens 8", "name the function"),
        ("own_models.py:towers --tokens 8", "cannot find the function 'towers'"),
        ("missing.py:tower --tokens 8", "missing.py"),
        ("own_models.py:nothing --tokens 8", "must return a model"),
        ("own_models.py:tower", "give --tokens"),
        ("own_models.py:tower --tokens 8", "could not run Sequential"),
        ("own_models.py:with_a_batch --tokens 8", "leave out --tokens"),
        ("own_models.py:with_a_batch --profile H101", "none of the profiles"),
        ("own_models.py:with_a_batch --between-nodes 0", "a link's speed is in GB a second"),
        ("own_models.py:with_a_batch --memory-limit 500", "at most the GPU's 79.18 GiB"),
        ("own_models.py:with_a_batch --profile A100 --fp8", "has no fp8"),
        ("own_models.py:failing", "raised ZeroDivisionError"),
        ("own_models.py:with_a_batch --gpus 0", "from 1 to 65,536"),
        ("own_models.py:tower --tokens 9999999999", "from 1 to 2,097,152"),
        (". --tokens 8", "config.json"),
    ],
)
def test_bad_input_is_refused_in_a_line(capsys, arguments, error):
    with pytest.raises(SystemExit, match="2"):
        main(["plan", "--gpus", "2", "--batch", "4", *arguments.split()])
    assert error in capsys.readouterr().err


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", id="nccl")])
def test_a_measured_profile_serves_a_plan(capsys, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    assert main(["measure", "--device", device, "--seconds", "0.001", "--out", "own.json"]) == 0
    assert "GB/s between nodes (assumed)" in capsys.readouterr().out
    flags = "--gpus", "2", "--batch", "4", "--profile", "own.json"
    assert "from a profile that was measured" in plan(capsys, "own_models.py:with_a_batch", *flags).out
