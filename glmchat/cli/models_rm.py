"""`glmchat models rm`."""

import shlex
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from glmchat.cli.flags import JsonFlag
from glmchat.cli.models_list import rehearsal_files
from glmchat.cli.output import print_json, print_stderr, print_text
from glmchat.errors import GlmchatError
from glmchat.units import format_size

_REHEARSAL = "rehearsal"


class _Target(NamedTuple):
    name: str
    size_bytes: int
    delete: Callable[[], int]  # returns the bytes freed


def run(
    names: Annotated[
        list[str],
        typer.Argument(metavar="MODEL...", help="Names from `models list`, or `rehearsal`."),
    ],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Delete models that glmchat downloaded, with their conversions. Conversations stay.

    It asks first, and refuses files that you or another program put there. If a name is refused,
    nothing is deleted.
    """
    targets = {target.name: target for target in map(_find, names)}
    sizes = ", ".join(f"{name} ({format_size(one.size_bytes)})" for name, one in targets.items())
    if not yes:
        if not sys.stdin.isatty():
            raise GlmchatError(f"This would delete {sizes}. With no terminal to ask on, add --yes.")
        print_stderr(f"Delete {sizes}? [y/N] ", end="")
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            raise GlmchatError("Nothing was deleted.")
    freed = sum(target.delete() for target in targets.values())
    if as_json:
        print_json({"deleted": list(targets), "freed_bytes": freed})
    else:
        print_text(f"Deleted {', '.join(targets)}, which freed {format_size(freed)}.")


def _find(name: str) -> _Target:
    from glmchat.checkpoint.files import size_or_zero
    from glmchat.checkpoint.inventory.downloaded import delete, own_models

    if name == _REHEARSAL and (files := rehearsal_files()):
        size = sum(map(size_or_zero, files))
        return _Target(name, size, partial(_unlink, files, size))
    # A conversion has its original's repository, even if another program downloaded that.
    named = (model for model in own_models() if model.is_named(name))
    match [model for model in named if model.listings or name != model.repo]:
        case []:
            raise GlmchatError(_why_not(name))
        case [model]:
            return _Target(model.name, model.size_bytes, partial(delete, model))
        case several:
            raise GlmchatError(f"{name} fits {' and '.join(m.name for m in several)}. Give one.")


def _unlink(files: list[Path], size: int) -> int:
    for file in files:
        file.unlink(missing_ok=True)
    return size


def _why_not(name: str) -> str:
    from glmchat.checkpoint.downloading.presets import local_path
    from glmchat.checkpoint.inventory.found import candidates

    other = next((model for model in candidates() if model.is_named(name)), None)
    if other and other.repo:
        command = shlex.join(["hf", "cache", "rm", f"model/{other.repo}"])
        return f"glmchat did not download {name}. `{command}` deletes all of that repository."
    if other:
        return f"{name} belongs to {other.owner}, so glmchat leaves it alone. Delete it there."
    if name and local_path(name).exists():
        return f"glmchat did not download {name}, so it leaves it alone. Delete it yourself."
    return f"There is no model {name!r} to delete. `glmchat models` lists those that are here."
