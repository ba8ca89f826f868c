"""The `tokenfeed` command."""

import io
import sys
import warnings

import typer

from tokenfeed._base import ConfigError, TokenfeedError
from tokenfeed._cli import bench, convert, display, index, inspect, prepare, verify

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(prepare.prepare)
app.command()(convert.convert)
app.command()(index.index)
app.command()(inspect.inspect)
app.command()(verify.verify)
app.command()(bench.bench)


@app.callback()
def _describe() -> None:
    """Turn token files into training batches."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: display.complain("Warning", str(message))
        try:
            app()
        except TokenfeedError as error:
            display.complain(type(error).__name__, str(error))
            sys.exit(2 if isinstance(error, ConfigError) else 1)
