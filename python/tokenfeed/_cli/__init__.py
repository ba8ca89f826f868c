"""The `tokenfeed` command."""

import io
import sys
import warnings

import typer

from tokenfeed._base.errors import ConfigError, TokenfeedError
from tokenfeed._cli import bench, convert, display, index, inspect, prepare, verify

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (
    prepare.prepare,
    convert.convert,
    index.index,
    inspect.inspect,
    verify.verify,
    bench.bench,
):
    app.command()(command)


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
