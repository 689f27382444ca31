"""A fixed sample of `make conformance`. It runs in a process of its own: torch's op database changes global flags."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    "arguments",
    [
        "--part 3/20 --samples 1",
        "--form rules -k softmax|conv1d|group_norm|^(addmm|gather|index_add|cat|view|amax|tril)$",
    ],
    ids=["ops", "rules"],
)
def test_a_sample_of_the_op_database(arguments):
    command = [sys.executable, "-m", "tests.conformance", "--timeout", "300", *arguments.split()]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
