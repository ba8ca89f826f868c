"""The `tokenfeed` command."""

import io
import os
import sys
import warnings
from typing import Annotated, Any

import typer
import typer.core

import tokenfeed
from tokenfeed import _display as display
from tokenfeed._base import ConfigError, TokenfeedError
from tokenfeed._cli import bench, convert, index, inspect, prepare, verify


class _BareFlags:
    """Keeps the help from showing `--json <bool>`, as if a flag took a value."""

    def get_params(self, context: Any) -> Any:
        params = super().get_params(context)  # type: ignore[misc]
        for param in params:
            if getattr(param, "is_flag", False):
                param.metavar = " "
        return params


class _Command(_BareFlags, typer.core.TyperCommand): ...


class _Group(_BareFlags, typer.core.TyperGroup): ...


app = typer.Typer(
    cls=_Group,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(cls=_Command)(prepare.prepare)
app.command(cls=_Command)(convert.convert)
app.command(cls=_Command)(index.index)
app.command(cls=_Command)(inspect.inspect)
app.command(cls=_Command)(verify.verify)
app.command(cls=_Command)(bench.bench)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print("tokenfeed", tokenfeed.__version__)
        raise typer.Exit


@app.callback()
def _describe(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Turn token files into training batches."""


def main() -> None:
    # With its usual allocator, Arrow takes a third longer to read Parquet on our threads.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: display.complain("Warning", str(message))
        try:
            app()
        except TokenfeedError as error:
            display.complain(type(error).__name__, str(error))
            sys.exit(2 if isinstance(error, ConfigError) else 1)
        except MemoryError:
            display.complain("MemoryError", "memory ran out. Give the job more, or fewer workers.")
            sys.exit(1)
