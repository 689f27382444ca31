"""The examples in the manual's pages on tensor parallelism run as written."""

import re
from pathlib import Path

import pytest

from tests.harness import on_ranks


@pytest.mark.parametrize("page", ["tensor-parallel", "auto-plan", "verify"])
@on_ranks(4, backends=("gloo",))
def test_examples(group, page):
    path = Path(__file__).parents[3] / "docs" / f"{page}.md"
    examples = re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)
    assert examples
    exec(compile("\n".join(examples), path.name, "exec"), {})
