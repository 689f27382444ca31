"""The reference is whole and current."""

import importlib
import tomllib

import pytest

from docs import reference
from tests.docs.pages import blocks, read


def test_every_public_name_has_a_docstring():
    assert reference.undocumented() == []


def test_the_page_is_current():
    assert reference.page() == read("docs/reference.md"), "run `make reference`"


def test_no_package_is_left_out():
    packages = tomllib.loads(read("pyproject.toml"))["tool"]["setuptools"]["packages"]
    outermost = [name for name in packages if name.count(".") == 1 and importlib.import_module(name).__all__]
    assert set(outermost) <= {f"shardmesh.{name}" for name in reference.PACKAGES}


def test_an_example_becomes_a_script_that_the_pages_test_does_not_run():
    def double(x):
        """Twice `x`.

        Example:
            >>> import math
            >>> for x in (1, math.inf):
            ...     print(double(x))
            2
            inf
        """

    script = "import math\n\nfor x in (1, math.inf):\n    print(double(x))\n# -> 2\n# -> inf\n"
    assert list(reference.entry("double", double))[2:] == ["Twice `x`.", "Example:", f"```python fragment\n{script}```"]
    assert {block.kind for block in blocks("docs/reference.md")} == {"python fragment"}


def test_prose_after_an_example_is_refused_and_not_lost():
    def double(x):
        """Twice `x`.

        Example:
            >>> print(double(1))
            2

        It takes strings too.
        """

    with pytest.raises(ValueError, match="double's docstring"):
        reference.parts_of(double)
