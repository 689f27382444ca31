"""Writes `reference.md` beside this file, from the docstrings of the public names: `make reference`."""

import dataclasses
import importlib
import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PACKAGES = ("dtensor", "dtensor.debug", "parallel", "checkpoint", "collectives", "collectives.functional")
PACKAGES += ("checkpoint.format_utils", *(f"integrations.{x}" for x in ("transformers", "peft", "trl", "lightning")))
PAGE = Path(__file__).with_suffix(".md")
HEAD = (
    "# Reference\n\nEvery public name. Later releases keep these, and may change anything that is not here.\n"
    "`make reference` writes this page from the docstrings, so edit those."
)
# Members that the packages share among themselves.
INTERNAL = {
    "Shard": {"blocks", "is_contiguous", "local_size", "ranges", "simplest", "span", "unit"},
    "TrainerStrategy": {"is_distributed"},
    "Work": {"all_of"},
}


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


def entry(name: str, value: Any) -> Iterator[str]:
    yield f"### {name}"
    if (call := signature(name, value)) != name:
        yield f"`{call}`"
    yield from paragraphs(docstring(value))
    lines = []
    for member, function in members(value):
        first, *rest = paragraphs(docstring(function))
        lines.append(f"- `.{signature(member, function)}`: {first}")
        lines += [f"  {line}" for paragraph in rest for line in paragraph.splitlines()]
    if lines:
        yield "\n".join(lines)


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
