"""The example job gives one device's losses, also across a resume on another mesh."""

import sys

import pytest
import torch

from tests.harness import on_ranks
from tests.job.one_device import SMALL, assert_losses_of_one_device, example


def run_legs(group, folder, monkeypatch, legs):
    device, log = torch.get_default_device().type, folder / "losses.jsonl"
    for layout, steps in legs:
        options = [*layout.split(), f"--steps={steps}", f"--device={device}", f"--checkpoints={folder / 'saved'}"]
        monkeypatch.setattr(sys, "argv", ["train.py", *SMALL, *options, f"--log={log}"])
        example("train").main()
    if group.rank == 0:
        assert_losses_of_one_device(log, steps, device)


@on_ranks(4, backends=("gloo", "mpi", "nccl"))
def test_four_ranks(group, tmp_path, monkeypatch):
    run_legs(group, tmp_path, monkeypatch, [("--tp=2", 10), ("", 13), ("", 13), ("--tp=4", 16)])


@on_ranks(4, backends=("gloo", "mpi", "nccl"))
def test_a_pipeline_resumes_and_is_resumed(group, tmp_path, monkeypatch):
    legs = [("--pp=2 --microbatches=2", 10), ("", 13), ("--pp=2 --tp=2 --microbatches=4", 16)]
    run_legs(group, tmp_path, monkeypatch, legs)


@on_ranks(2, backends=("nccl",))
def test_two_ranks(group, tmp_path, monkeypatch):
    run_legs(group, tmp_path, monkeypatch, [("--tp=2", 20), ("", 28)])


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_text("café\nnaïve\n", encoding=encoding, newline=newline)
    assert example("corpus").read_text(tmp_path / "text") == "café\nnaïve\n"


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("café".encode("cp1252"), [], "is not utf-8 at byte 3; if it is text, give its encoding"),
        ("plain".encode("utf-16-le"), [], "has NUL characters"),
        (bytes(range(8)), [], "has NUL characters"),
        ("café".encode("cp1252"), ["--encoding=cp1252"], "the text has 5 bytes"),
        (b"", [], "the text has 0 bytes"),
        (b"text", ["--encoding=klingon"], "unknown encoding"),
        (b"text" * 99, ["--text=nowhere.txt"], "No such file"),
        (b"text" * 99, ["--tp=2"], "the number of ranks (1) must be a multiple of --tp (2)"),
        (b"text" * 99, ["--pp=2"], "must be a multiple of --pp times --tp (2)"),
        (b"text" * 99, ["--steps=0"], "not a whole number above 0"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_input_is_explained(tmp_path, monkeypatch, capsys, data, options, message):
    (tmp_path / "text").write_bytes(data)
    monkeypatch.setattr(sys, "argv", ["train.py", f"--text={tmp_path / 'text'}", *options])
    with pytest.raises(SystemExit, match="2"):
        example("train").main()
    assert message in capsys.readouterr().err
