"""What users wrote against a release, or stored with one, keeps working. Never edit a fixture. To
public_names.txt only add: a line, or a last keyword that has a default."""

import importlib
import inspect
import os
import shutil

import pytest
import typer

import tokenfeed
from support import shards
from support.helpers import cli, documents, plain, run_python, weights
from support.shards import FIXTURES
from tokenfeed import Corpus, Loader
from tokenfeed._cli import app

PACKAGE = shards.ROOT / "python" / "tokenfeed"


def signature(function):
    found = inspect.signature(function)
    bare = [p.replace(annotation=p.empty) for p in found.parameters.values() if p.name != "self"]
    text = str(found.replace(parameters=bare, return_annotation=found.empty))
    return text.partition("=<function")[0] + "=...)" if "=<function" in text else text


def public_names():
    paths = (path.relative_to(PACKAGE.parent).with_suffix("") for path in PACKAGE.rglob("*.py"))
    modules = sorted(
        ".".join(path.parts) for path in paths if not any(p.startswith("_") for p in path.parts)
    )
    for module in [tokenfeed, *map(importlib.import_module, modules)]:
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            bases = [
                base
                for base in getattr(value, "__mro__", ())
                if base.__module__.startswith("tokenfeed")
            ]
            members = {
                key: member for base in reversed(bases) for key, member in vars(base).items()
            }
            call = members.get("__init__") if bases else value
            yield path + (signature(call) if call else "")
            for key, member in sorted(members.items()):
                if not key.startswith("_") and not isinstance(member, int):
                    yield f"{path}.{key}" + (
                        signature(member) if inspect.isfunction(member) else ""
                    )
    for name, command in typer.main.get_command(app).commands.items():
        flags = (flag for option in command.params for flag in option.opts + option.secondary_opts)
        yield from (f"tokenfeed {name} {flag}" for flag in flags if flag.startswith("-"))


def test_the_public_names_and_signatures():
    assert list(public_names()) == (FIXTURES / "public_names.txt").read_text().splitlines()


@pytest.mark.parametrize("format", ["megatron", "llmc", "raw"])
def test_datasets_of_version_1(format):
    corpus = Corpus(folder := FIXTURES / "datasets_v1" / format)
    assert (documents(corpus), weights(corpus)) == (
        [[5, 6, 2], [7, 8, 2], [9, 2]],
        [[0, 1], [0.5, 1], [1]],
    )
    assert "no damage" in cli("verify", folder)


def test_datasets_of_version_2():
    corpus = Corpus(folder := FIXTURES / "datasets_v2")
    assert documents(corpus) == [[0, 20, 15, 2], [0, 4, 2]]
    assert [corpus.document_id(0), corpus.document_id(1)] == ["first", "sécond"]
    assert "no damage" in cli("verify", folder)


def test_prepared_pairs_of_version_1():
    batch = plain(
        next(
            Loader(
                Corpus(FIXTURES / "datasets_v1" / "pairs"),
                seq_len=4,
                batch_size=1,
                packing="single",
            )
        )
    )
    assert (batch["chosen_targets"], batch["rejected_targets"]) == (
        [[98, 255, -100, -100]],
        [[99, 100, 255, -100]],
    )


def test_indexes_of_version_1(tmp_path):
    for path in shutil.copytree(FIXTURES / "indexes_v1", folder := tmp_path / "a").iterdir():
        os.utime(path, (10**9, 10**9))  # Git keeps no times.
    for name in ("scanned.bin", "dolma.npy"):
        assert "1 up to date" in cli("index", folder / name, "--eos-id", 2)
        assert documents(Corpus(folder / name, eos_id=2)) == [[5, 6, 2], [7, 2]]


def test_the_loader_imports_no_library_but_torch_and_numpy():
    """`tests/gpu/run` runs where nothing else can be installed."""
    code = "import sys; from tokenfeed import Loader; print(*sys.modules)"
    assert {"xopen", "typer", "pyarrow"}.isdisjoint(run_python(code).split())
