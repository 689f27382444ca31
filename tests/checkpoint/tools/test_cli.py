"""`shardmesh checkpoint`."""

import argparse
import enum
import io
import json
import os
import pickle
import shutil
import sys

import pytest
import safetensors
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.checkpoint.state_dict import get_state_dict as torch_state_dict

from shardmesh.checkpoint import get_state_dict, load, save, set_state_dict
from shardmesh.checkpoint.tools import offline
from shardmesh.checkpoint.tools.cli import main
from shardmesh.launch import cli as launcher
from tests.checkpoint.common import FROZEN, assert_same, contents, data_files, flip_data, mlp, train
from tests.harness import seeded

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def run(*arguments):
    return main([str(argument) for argument in arguments])


def test_inspect_lists_tensors_ties_values_and_state_by_rank(capsys):
    assert launcher.main(["checkpoint", "inspect", str(FROZEN)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "format 1, saved by 4 ranks, 20 keys, 4 data files" in lines[0]
    assert "model.head float32[7, 5] in 2 x 2 pieces, tied to model.embedding" in lines
    assert "values.betas (0.9, 0.95)" in lines and "own.position differs by rank; first: 0" in lines
    assert run("inspect", FROZEN, "--key", "modle") == 1
    assert "start with 'model', 'optim'" in capsys.readouterr().err


def test_verify_names_every_damaged_file(tmp_path, capsys):
    folder = shutil.copytree(FROZEN, tmp_path / "copy")
    assert run("verify", folder) == 0 and "is whole" in capsys.readouterr().out
    files = data_files(folder)
    flip_data(files[0])
    files[1].unlink()
    os.truncate(files[3], 100)
    assert run("verify", folder) == 1
    said = capsys.readouterr().err
    assert [file.name in said for file in files] == [True, True, False, True] and "damaged in 3 places" in said


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    assert run("verify", FROZEN) == 0
    assert "verify:" in sys.stderr.getvalue() and "%|" in sys.stderr.getvalue()


def test_merge_writes_whole_tensors_in_parts_that_fit_its_buffer(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(offline, "_BUFFER_BYTES", 16)
    target, want = tmp_path / "out/model.safetensors", {}
    load(want, checkpoint_id=FROZEN, from_rank=2)
    assert run("merge", FROZEN, target) == 1 and "--from-rank" in capsys.readouterr().err
    assert run("merge", FROZEN, target, "--key", "model") == 0
    merged = safetensors.torch.load_file(target)
    merged["phase"] = merged["phase"].view(torch.complex128).squeeze(-1)
    assert_same({key: merged[key] for key in want["model"]}, want["model"])
    assert run("merge", FROZEN, target, "--from-rank", 2) == 1 and "--force" in capsys.readouterr().err
    assert run("merge", FROZEN, target, "--from-rank", 2, "--force") == 0
    with safetensors.safe_open(target, "pt") as file:
        assert json.loads(file.metadata()["value:own.position"]) == 20
        assert file.get_tensor("own.counts").tolist() == [2, 2]


def test_merging_a_damaged_checkpoint_leaves_no_file(tmp_path):
    save({"w": seeded(3)}, checkpoint_id=tmp_path)
    flip_data(data_files(tmp_path)[0])
    before = contents(tmp_path)
    assert run("merge", tmp_path, tmp_path / "w.safetensors") == 1
    assert contents(tmp_path) == before


def test_a_converted_run_trains_on_as_it_would_have(tmp_path):
    def start(seed):
        model = mlp(seed=seed)
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [3])

    def advance(model, optimizer, schedule, batches):
        for batch in batches:
            train(model, optimizer, [batch])
            schedule.step()

    batches, first, second = seeded(5, 4, 6), start(0), start(1)
    advance(*first, batches[:2])
    theirs = dict(zip(("model", "optim"), torch_state_dict(*first[:2]), strict=True))
    dcp.save(theirs | {"lr": first[2], "pair": (seeded(2), 3)}, checkpoint_id=tmp_path / "theirs", no_dist=True)
    assert run("convert", tmp_path / "theirs", tmp_path / "ours") == 0
    state = dict(zip(("model", "optim"), get_state_dict(*second[:2]), strict=True)) | {"lr": second[2], "pair": None}
    load(state, checkpoint_id=tmp_path / "ours")
    set_state_dict(*second[:2], model_state_dict=state["model"], optim_state_dict=state["optim"])
    assert_same(state["pair"], (seeded(2), 3))
    advance(*first, batches[2:])
    advance(*second, batches[2:])
    assert_same(second[0].state_dict(), first[0].state_dict())


def save_in_shards(folder, tensor, boxes):
    """PyTorch's own writer stores the shards, and its metadata is then made to call them one tensor."""
    shards = {str(n): tensor[a:b, c:d].clone() for n, (a, b, c, d) in enumerate(boxes)}
    dcp.save(shards, checkpoint_id=folder, no_dist=True)
    metadata = dcp.FileSystemReader(folder).read_metadata()
    item = metadata.state_dict_metadata["0"]
    item.size = tensor.shape
    item.chunks = [ChunkStorageMetadata(torch.Size([a, c]), torch.Size([b - a, d - c])) for a, b, c, d in boxes]
    metadata.state_dict_metadata, metadata.planner_data = {"w": item}, {"w": ("w",)}
    metadata.storage_data = {
        MetadataIndex("w", item.chunks[int(at.fqn)].offsets): info for at, info in metadata.storage_data.items()
    }
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def test_shards_that_form_no_grid_convert_and_a_hole_is_refused(tmp_path, capsys):
    tensor, boxes = seeded(5, 6), [(0, 2, 0, 6), (2, 5, 0, 1), (2, 4, 1, 6), (4, 5, 1, 6), (5, 5, 0, 6)]
    save_in_shards(tmp_path / "theirs", tensor, boxes)
    assert run("convert", tmp_path / "theirs", tmp_path / "ours") == 0
    back = {}
    load(back, checkpoint_id=tmp_path / "ours")
    assert_same(back, {"w": tensor})
    save_in_shards(tmp_path / "holed", tensor, boxes[:3])
    assert run("convert", tmp_path / "holed", tmp_path / "none") == 1
    assert "do not cover it" in capsys.readouterr().err and not (tmp_path / "none").exists()


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_metadata_whose_enums_were_pickled_by_name_converts(tmp_path, monkeypatch):
    monkeypatch.setattr(enum.Enum, "__reduce_ex__", lambda member, _: (getattr, (type(member), member.name)))
    dcp.save({"w": seeded(2)}, checkpoint_id=tmp_path / "theirs", no_dist=True)
    assert b"getattr" in (tmp_path / "theirs/.metadata").read_bytes()
    assert run("convert", tmp_path / "theirs", tmp_path / "ours") == 0
    load(state := {"w": torch.zeros(2)}, checkpoint_id=tmp_path / "ours")
    assert state["w"].equal(seeded(2))


def test_converting_runs_no_code_from_the_pickles(tmp_path, capsys):
    state = {"w": seeded(2), "args": argparse.Namespace(), "trap": MakesFolder(tmp_path / "ran")}
    dcp.save(state, checkpoint_id=tmp_path / "theirs", no_dist=True)
    assert run("convert", tmp_path / "theirs", tmp_path / "ours", "--skip", "args") == 1
    assert "leave it out with --skip trap" in capsys.readouterr().err
    assert run("convert", tmp_path / "theirs", tmp_path / "ours", "--skip", "args", "--skip", "trap") == 0
    (tmp_path / "theirs/.metadata").write_bytes(pickle.dumps(state["trap"]))
    assert run("convert", tmp_path / "theirs", tmp_path / "other") == 1
    assert "has no place" in capsys.readouterr().err and not (tmp_path / "ran").exists()
