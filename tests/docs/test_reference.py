"""The reference is whole and current."""

import importlib
import tomllib

from docs import reference
from tests.docs.pages import read


def test_every_public_name_has_a_docstring():
    assert reference.undocumented() == []


def test_the_page_is_current():
    assert reference.page() == read("docs/reference.md"), "run `make reference`"


def test_no_package_is_left_out():
    packages = tomllib.loads(read("pyproject.toml"))["tool"]["setuptools"]["packages"]
    outermost = [name for name in packages if name.count(".") == 1 and importlib.import_module(name).__all__]
    assert set(outermost) <= {f"shardmesh.{name}" for name in reference.PACKAGES}
