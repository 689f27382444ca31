"""The page of environment variables has those that the source names, and no setting of ours that it lacks."""

import ast
import re

from tests.docs.pages import ROOT, read

PACKAGES = ("collectives", "dtensor", "parallel", "checkpoint", "integrations", "launch")
# Other words in capitals, in files that also use the environment.
NO_VARIABLES = re.compile(r"SIG[A-Z0-9]+|SC_\w+|FAILED|MPICH|CPU|[A-Z]\d+S?")


def variables_in(source):
    """Ours anywhere. Others as a whole string, or as a keyword, in a file that uses the environment."""
    found = set(re.findall(r"\bSHARDMESH_[A-Z0-9_]+", source))
    if re.search(r"\b(environ|getenv|putenv|unsetenv|env)\b", source):
        for node in ast.walk(ast.parse(source)):
            word = node.value if isinstance(node, ast.Constant) else getattr(node, "arg", None)
            if isinstance(word, str) and re.fullmatch(r"[A-Z]\w*", word) and word.isupper() and len(word) > 2:
                found.add(word)
    return {name for name in found if not NO_VARIABLES.fullmatch(name)}


def test_a_variable_is_found_however_it_is_used():
    source = "os.getenv('ONE'); run(env={'TWO': '1'}); os.environ.update(THREE='1'); 'set SHARDMESH_FOUR=1'; 'SIGINT'"
    assert variables_in(source) == {"ONE", "TWO", "THREE", "SHARDMESH_FOUR"}


def test_the_page_has_every_variable():
    sources = [path.read_text(encoding="utf-8") for name in PACKAGES for path in (ROOT / name).rglob("*.py")]
    used = set().union(*map(variables_in, sources))
    listed = set(re.findall(r"`([A-Z]\w+)\*?`", read("docs/environment.md")))
    assert used - listed == set(), "add these to docs/environment.md, or to NO_VARIABLES"
    assert {name for name in listed - used if name.startswith("SHARDMESH_")} == set()
