"""Writes `reference.md` beside this file, from the docstrings of the public names: `make reference`.

Each of those docstrings ends with an example, under one of the `HEADINGS`. It is in doctest's form, but runs as a
script does: it shows only what it prints. `tests/docs/test_docstrings.py` runs them all.
"""

import dataclasses
import doctest
import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

PACKAGES = ("dtensor", "dtensor.debug", "parallel", "checkpoint", "collectives", "collectives.functional")
PACKAGES += ("checkpoint.format_utils", *(f"integrations.{x}" for x in ("transformers", "peft", "trl", "lightning")))
PAGE = Path(__file__).with_suffix(".md")
HEADINGS = ON_RANKS, ON_GPUS, IN_ONE_PROCESS = "Example:", "Example, on GPUs:", "Example, in one process:"
IMPORTS = """\
import torch
from torch import nn
from shardmesh import checkpoint, collectives
from shardmesh.dtensor import *
from shardmesh.dtensor.debug import *
from shardmesh.parallel import *
"""
RANKS = 2
JOINING = f"""\
mesh = init_device_mesh("cpu", ({RANKS},))
rank = mesh.get_rank()
torch.manual_seed(0)
"""
PRINTED = "# -> "
DEFINITIONS, IMPORTING = ("def ", "class ", "@"), ("import ", "from ")
HEAD = f"""\
# Reference

Every public name, with an example. Later releases keep these names, and may change anything that is not here.
`make reference` writes this page from the docstrings, so edit those.

To run an example, put it after these lines, and in an empty folder start
`shardmesh run --standalone --nproc-per-node {RANKS} example.py`:

```python fragment
{IMPORTS}
{JOINING}```

An example "in one process" takes only the imports, and starts with `python example.py`.
After `{PRINTED.strip()}` comes what rank 0 prints, in which `...` stands for any text."""
# Members that the packages share among themselves.
INTERNAL = {
    "Shard": {"blocks", "is_contiguous", "local_size", "ranges", "simplest", "span", "unit"},
    "TrainerStrategy": {"is_distributed"},
    "Work": {"all_of"},
}


class Example(NamedTuple):
    heading: str
    statements: list[doctest.Example]

    @property
    def code(self) -> str:
        return "".join(statement.source for statement in self.statements)


def exported(package: str) -> Iterator[tuple[str, Any]]:
    module = importlib.import_module(f"shardmesh.{package}")
    for name in sorted(module.__all__, key=str.lower):
        if not inspect.ismodule(value := getattr(module, name)):
            yield name, value


def members(cls: Any) -> Iterator[tuple[str, Any]]:
    """The public methods and properties of a class, without those that a base class explains."""
    for name, value in vars(cls).items() if inspect.isclass(cls) else ():
        value = getattr(value, "__func__", value)
        is_new = not any(hasattr(base, name) for base in cls.__bases__)
        is_public = name[0] != "_" and name not in INTERNAL.get(cls.__name__, ())
        differs = value.__doc__ and ".integrations." not in cls.__module__  # Theirs are the host's hooks.
        if is_public and (isinstance(value, property) or inspect.isfunction(value)) and (is_new or differs):
            yield name, value


def docstring(value: Any) -> str:
    """Its own, not an inherited one nor the signature that a dataclass makes up."""
    text = value.__doc__ or ""
    return "" if inspect.isclass(value) and text.startswith(f"{value.__name__}(") else inspect.cleandoc(text)


def parts_of(value: Any) -> tuple[str, Example | None]:
    """A docstring's prose, and the example that ends it."""
    text = docstring(value)
    for heading in HEADINGS:
        prose, _, rest = text.partition(f"\n\n{heading}\n")
        if rest:
            pieces = doctest.DocTestParser().parse(rest, value.__name__)
            if any(isinstance(piece, str) and piece.strip() for piece in pieces):
                raise ValueError(f"only code and what it prints may follow {heading!r} in {value.__name__}'s docstring")
            return prose, Example(heading, [piece for piece in pieces if not isinstance(piece, str)])
    return text, None


def signature(name: str, value: Any) -> str:
    """Without annotations, whose spelling depends on the version of Python."""
    if isinstance(value, property) or (inspect.isclass(value) and not _is_made_by_users(value)):
        return name
    parameters = []
    for parameter in inspect.signature(value.__init__ if inspect.isclass(value) else value).parameters.values():
        default = _Call(parameter.default) if dataclasses.is_dataclass(parameter.default) else parameter.default
        if parameter.name not in ("self", "cls"):
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return f"{name}{inspect.Signature(parameters)}"


def _is_made_by_users(cls: type) -> bool:
    is_ours = getattr(cls.__init__, "__module__", "").startswith("shardmesh.")
    return is_ours and cls.__name__ not in ("FSDPModule", "Group", "Meta", "Work")


class _Call:
    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"{type(self.value).__name__}()"


def paragraphs(text: str) -> list[str]:
    """A docstring as Markdown, in which sections such as `Args:` become lists."""
    found = []
    for paragraph in text.split("\n\n"):
        if section := re.match(r"(Args|Attributes|Raises):\n", paragraph):
            items = [" ".join(item.split()) for item in re.split(r"\n {4}(?=\S)", paragraph)[1:]]
            lead = {"Args": "", "Attributes": ".", "Raises": ""}[section[1]]
            bullet = "- Raises" if section[1] == "Raises" else "-"
            found.append("\n".join(re.sub(r"^(\S+):", rf"{bullet} `{lead}\1`:", item) for item in items))
        else:
            found.append(paragraph if paragraph.startswith("    ") else " ".join(paragraph.split()))
    return found


def script(example: Example) -> str:
    """Without prompts, so that it can be pasted, and with the blank lines that ruff asks for."""
    lines, before = [], ""
    for statement in example.statements:
        if before and (before.startswith(DEFINITIONS) or statement.source.startswith(DEFINITIONS)):
            lines += ["", ""]
        elif before.startswith(IMPORTING) and not statement.source.startswith(IMPORTING):
            lines.append("")
        lines += statement.source.splitlines()
        lines += [PRINTED + line for line in statement.want.splitlines()]
        before = statement.source
    return "\n".join(lines)


def entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}"
    if (call := signature(name, value)) != name:
        yield f"`{call}`"
    prose, example = parts_of(value)
    yield from paragraphs(prose)
    lines = []
    for member, function in members(value):
        first, *rest = paragraphs(docstring(function))
        lines.append(f"- `.{signature(member, function)}`: {first}")
        lines += [f"  {line}" for paragraph in rest for line in paragraph.splitlines()]
    if lines:
        yield "\n".join(lines)
    if example:
        # As a fragment, which the test of the manual's pages does not run.
        yield from (example.heading, f"```python fragment\n{script(example)}\n```")


def undocumented() -> list[str]:
    names = []
    for package in PACKAGES:
        for name, value in exported(package):
            named = [(name, value), *((f"{name}.{member}", function) for member, function in members(value))]
            names += [f"shardmesh.{package}.{name}" for name, value in named if not docstring(value)]
    return names


def page() -> str:
    parts = [HEAD, " · ".join(f"[{package}](#shardmesh{package.replace('.', '')})" for package in PACKAGES)]
    for package in PACKAGES:
        module = importlib.import_module(f"shardmesh.{package}")
        parts += [f"## {module.__name__}", *paragraphs(docstring(module))]
        for name, value in exported(package):
            parts += entry(name, value)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    if missing := undocumented():
        sys.exit(f"these public names need a docstring: {', '.join(missing)}")
    PAGE.write_text(page())
