"""Pages as their reader follows them: files to save, commands to type, and what those print.

A `python` block whose first line is `# NAME.py` is a file. An `sh` block is run if the next block has its output:
`text printed` for all of it, or `text failure` for the start of the report with which it fails.
"""

import itertools
import re
import subprocess
from typing import NamedTuple

import pytest

from tests.docs.pages import blocks

FILE = re.compile(r"# (\w+\.py)\n")
NUMBER = re.compile(r"\d+\.\d{3}\b")
TUTORIAL = "docs/tutorial.md"


class Command(NamedTuple):
    """`files` is all that the reader has saved before it, by name."""

    files: dict[str, str]
    line: str
    printed: str
    fails: bool

    def check(self, output):
        """Another processor may round the last digit the other way."""
        assert NUMBER.sub("N", output) == NUMBER.sub("N", self.printed), self.line
        found, wanted = ([float(number) for number in NUMBER.findall(text)] for text in (output, self.printed))
        assert found == pytest.approx(wanted, abs=1.1e-3), self.line

    def run_in_a_shell(self, folder):
        for name, text in self.files.items():
            (folder / name).write_text(text)
        done = subprocess.run(f"{self.line} 2>&1", shell=True, cwd=folder, capture_output=True, text=True, timeout=600)
        assert bool(done.returncode) == self.fails, done.stdout
        output = done.stdout.replace(f"{folder}/", "")
        self.check(output[: len(self.printed)] if self.fails else output)


def commands(page):
    files, found = {}, []
    for block, after in itertools.pairwise(blocks(page)):
        if block.kind == "python" and (name := FILE.match(block.text)):
            files = files | {name[1]: block.text}
        elif block.kind == "sh" and after.kind in ("text printed", "text failure"):
            found.append(Command(files, block.text.strip(), after.text, after.kind == "text failure"))
    return found


def extras_of_the_tutorial():
    return re.fullmatch(r"pip install '\.\[(.*)\]'\n", blocks(TUTORIAL)[0].text)[1].split(",")
