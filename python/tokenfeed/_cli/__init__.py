"""The `tokenfeed` command."""

import sys

import typer
from rich.console import Console
from rich.text import Text

from tokenfeed._cli.bench import bench
from tokenfeed._errors import ConfigError, TokenfeedError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(bench)


@app.callback()
def _describe() -> None:
    """Turn token files into training batches."""


def main() -> None:
    try:
        app()
    except TokenfeedError as error:
        text = Text.assemble((f"{type(error).__name__}: ", "bold red"), str(error))
        Console(stderr=True, soft_wrap=True).print(text)
        sys.exit(2 if isinstance(error, ConfigError) else 1)
