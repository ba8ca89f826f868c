"""The manual's pages, and a way to run their examples."""

import re
import shlex
import types
from contextlib import nullcontext

import pytest

from support.helpers import cli
from support.shards import ROOT

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
JOBS = ["README.md", "quick-start.md", "pre-training.md", "fine-tuning.md", "proteins.md"]


def examples_in(page):
    """Blocks of Python, and of tokenfeed's commands."""
    pattern = r"^```(?:python\n|sh\n(?=tokenfeed ))(.*?)^```"
    return re.findall(pattern, page.read_text(), re.DOTALL | re.MULTILINE)


def edited(examples, changes):
    """`changes` maps a text that some example has to the text that replaces it."""
    for old, new in changes.items():
        assert any(old in example for example in examples), old
        examples = [example.replace(old, new) for example in examples]
    return examples


def run_examples(examples, **names):
    """Returns a function that gives the names as they were after the example with some text.

    After commands, the name `printed` has their output.
    """
    snapshots = {}
    for example in examples:
        if example.startswith("tokenfeed "):
            commands = (shlex.split(line, comments=True)[1:] for line in example.splitlines())
            names["printed"] = "".join(cli(*command) for command in commands)
        else:
            warns = pytest.warns(UserWarning, match="passed over")
            with warns if "# Warns" in example else nullcontext():
                exec(example, names)
        snapshots[example] = types.SimpleNamespace(**names)

    def after(text):
        [found] = (snapshot for example, snapshot in snapshots.items() if text in example)
        return found

    return after
