"""Each public name's docstring ends with an example that runs as the reference says, and prints what it shows.

Its heading says where it runs: on ranks, on ranks with GPUs, or in one plain process. All ranks must reach its end, and
the first one's output is compared, statement by statement.
"""

import contextlib
import doctest
import importlib
import io
import re

import pytest
import torch

from docs import reference
from shardmesh.dtensor.propagation import registry
from tests.harness import on_ranks
from tests.harness.decorators import DEFAULT_BACKENDS

FLAGS = doctest.ELLIPSIS | doctest.DONT_ACCEPT_TRUE_FOR_1
EXAMPLES = {
    f"{package}.{name}": reference.parts_of(value)[1]
    for package in reference.PACKAGES
    for name, value in reference.exported(package)
}

# Once, before the ranks are forked, and not for seconds on each.
for family in ("llama", "mixtral"):
    importlib.import_module(f"transformers.models.{family}.modeling_{family}")


def place_of(example):
    if example.heading == reference.IN_ONE_PROCESS:
        return "one process"
    takes_a_gpu = '"cuda"' in example.code and torch.cuda.is_available()
    return "gpus" if example.heading == reference.ON_GPUS or takes_a_gpu else "cpus"


def names_at(place):
    return [name for name, example in EXAMPLES.items() if example and place_of(example) == place]


def run(name, example, rank=0):
    names, rules = {"__name__": "__main__"}, dict(registry.rules)
    exec(reference.IMPORTS + ("" if example.heading == reference.IN_ONE_PROCESS else reference.JOINING), names)
    try:
        for statement in example.statements:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile("\n" * statement.lineno + statement.source, f"<example of {name}>", "exec"), names)
            is_as_shown = doctest.OutputChecker().check_output(statement.want, printed.getvalue(), FLAGS)
            assert is_as_shown or rank > 0, f"{statement.source}shows\n{statement.want}but prints\n{printed.getvalue()}"
    finally:
        # The ranks go on to other tests, which must not find an example's rules.
        if registry.rules != rules:
            registry.rules.clear()
            registry.rules.update(rules)
            registry.plans.clear()


def test_every_public_name_has_an_example_that_uses_it_and_shows_a_result():
    def is_enough(name, example):
        is_used = re.search(rf"\b{name.rpartition('.')[2]}\b", example.code)
        return is_used and any(statement.want for statement in example.statements)

    assert [name for name, example in EXAMPLES.items() if not (example and is_enough(name, example))] == []


@pytest.mark.parametrize("name", names_at("cpus"))
@on_ranks(reference.RANKS, backends=DEFAULT_BACKENDS[:1])
def test_on_cpus(group, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(name, EXAMPLES[name], group.rank)


@pytest.mark.parametrize("name", names_at("gpus"))
@on_ranks(reference.RANKS, backends=["nccl"])
def test_on_gpus(group, name, tmp_path, monkeypatch):
    torch.set_default_device(None)  # As in a user's script.
    monkeypatch.chdir(tmp_path)
    run(name, EXAMPLES[name], group.rank)


@pytest.mark.parametrize("name", names_at("one process"))
def test_in_one_process(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run(name, EXAMPLES[name])


@pytest.mark.parametrize(("code", "shown"), [("print(2)", "3"), ("print(2)", ""), ("2", "2"), ("print(True)", "1")])
def test_other_output_than_is_shown_fails(code, shown):
    with pytest.raises(AssertionError, match="but prints"):
        run("nothing", reference.Example(reference.IN_ONE_PROCESS, [doctest.Example(code, shown)]))
