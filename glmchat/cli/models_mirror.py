"""`glmchat models mirror`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from glmchat.cli.flags import JsonFlag, Only
from glmchat.cli.output import print_json, print_text, stderr_reporter
from glmchat.errors import GlmchatError
from glmchat.options import ModelOptions
from glmchat.units import format_size


def run(
    name: Annotated[str, typer.Argument(metavar="MODEL", help="A model on this machine.")],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A folder on another drive.")],
    options: Annotated[ModelOptions, Only("exact")],
    as_json: JsonFlag = False,
) -> None:
    """Copy a model's experts to another drive, for --mirror.

    It copies as many shards as there is room for. If it is stopped, the same command carries on.
    """
    from glmchat.checkpoint.copying import copy_shards
    from glmchat.checkpoint.files import size_or_zero
    from glmchat.checkpoint.status import model_status
    from glmchat.models.blueprint import Blueprint

    status, exact = model_status(name, as_stored=options.exact), ["--exact"] * options.exact
    if status.damage:
        raise status.damage
    if not status.checkpoint:
        pull = shlex.join(["glmchat", "models", "pull", name, *exact])
        state = "not on this machine" if status.download_bytes else "not converted yet"
        raise GlmchatError(f"The weights of {name} are {state}. Run `{pull}` first.")
    shards, folder = Blueprint(status.checkpoint, options).catalog.paths(), folder.absolute()
    with stderr_reporter() as report:
        copies = copy_shards(shards, folder, report)
    size, missing = (sum(map(size_or_zero, some)) for some in (copies, shards - set(copies)))
    if as_json:
        counts = {"shards": len(shards), "copies": len(copies)}
        print_json({"folder": folder, **counts, "size_bytes": size, "missing_bytes": missing})
        return
    print_text(
        f"{folder} has {len(copies)} of {len(shards)} shards with experts, {format_size(size)}."
        + f" There is no room for the other {format_size(missing)}." * bool(missing)
    )
    command = shlex.join(["glmchat", "--model", name, *exact, "--mirror", str(folder)])
    print_text(f"Chat with it: {command}")
