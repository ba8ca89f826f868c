"""`tokenfeed prepare`: from raw data to a dataset."""

import inspect
from typing import Annotated, Any, get_args

import typer

from tokenfeed._cli import options
from tokenfeed._formats.trees import find_data
from tokenfeed._tools.prepare import reporting
from tokenfeed._tools.prepare.options import Options
from tokenfeed._tools.prepare.tasks import Task

# The fields of Options that have no `Flag`.
_OTHERS = {
    "inputs": Annotated[
        list[str],
        typer.Argument(
            help="JSON Lines, JSON, text, CSV, Parquet or FASTA files; folders; globs; URLs."
        ),
    ],
    "out": options.Out,
    "format": options.OutFormat,
    "shard_tokens": options.ShardTokens,
}


def prepare(**given: Any) -> None:
    """Tokenise text, chats, preference pairs or proteins. Run it again to continue after a kill."""
    chosen = Options(**given)
    reporting.run(
        find_data(chosen.storage, "INPUTS", chosen.inputs), chosen, Task.from_environment()
    )


def _for_typer(field: inspect.Parameter) -> inspect.Parameter:
    if field.name in _OTHERS:
        return field.replace(annotation=_OTHERS[field.name])
    kind, flag = get_args(field.annotation)
    names = [flag.name] if flag.name else []
    if kind is bool:  # Without a name, typer would add a --no-chat to --chat.
        names = ["--" + field.name.replace("_", "-")]
    option = typer.Option(*names, help=flag.help)
    return field.replace(annotation=Annotated[flag.type or kind, option])


_FIELDS = [f for f in inspect.signature(Options).parameters.values() if f.name != "storage_options"]
vars(prepare)["__signature__"] = inspect.Signature(list(map(_for_typer, _FIELDS)))
