"""A fixed sample of `make conformance`. It runs in a process of its own: torch's op database changes global flags."""

import json

import pytest

from tests.conformance.__main__ import main, summarize
from tests.harness.pool import fork_server
from tests.harness.waiting import wait_until

RUNS = [
    "--part 3/20 --samples 1",
    "--form rules -k softmax|conv1d|group_norm|^(addmm|gather|index_add|cat|view|amax|tril)$",
]


def run_all(folder):
    passed = []
    try:
        passed += [main(["--timeout", "300", *arguments.split()]) for arguments in RUNS]
    finally:
        (folder / "draft").write_text(json.dumps(passed))
        (folder / "draft").rename(folder / "passed")


@pytest.mark.forks
def test_a_sample_of_the_op_database(tmp_path):
    fork_server().start(run_all, (tmp_path,), {}, tmp_path / "log")
    wait_until((tmp_path / "passed").exists, "the sample", 900)
    assert json.loads((tmp_path / "passed").read_text()) == [True, True], (tmp_path / "log").read_text()


def test_an_op_with_no_sample_compared_does_not_pass():
    results = {"add": {"verdict": "ok", "cases": 12, "gathered": []}}
    assert summarize("shardmesh", results, "function")
    assert not summarize("shardmesh", results | {"mul": {"verdict": "ok", "cases": 0, "gathered": []}}, "function")
