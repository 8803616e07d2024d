"""The options and the output that commands share."""

import json
import os
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from jagline.configs.common.errors import UserError
from jagline.trainer.runtime.console import printable
from jagline.trainer.runtime.slurm import take_rank_from_slurm

Run = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or URI.")]
Data = Annotated[list[str], typer.Option("--data", metavar="P", help="A file, folder, glob or URI; one or more.")]
Labels = Annotated[
    list[str] | None, typer.Option("--label", metavar="COL", help="The label column; repeat it for several tasks.")
]
Job = Annotated[
    list[str] | None,
    typer.Argument(metavar="[CONFIG] [KEY=VALUE]...", help="A YAML file or a recipe's name, and keys to set."),
]
Train = Annotated[list[str] | None, typer.Option(metavar="P", help="Training rows: a file, folder, glob or URI.")]
Valid = Annotated[list[str] | None, typer.Option(metavar="P", help="Validation rows. Split off --data if not given.")]
Events = Annotated[
    list[str] | None, typer.Option(metavar="P", help="A raw log, to train retrieval on in place of --data.")
]
User = Annotated[str | None, typer.Option(metavar="COL", help="The log's user column.")]
Item = Annotated[str | None, typer.Option(metavar="COL", help="The log's item column.")]
Time = Annotated[str | None, typer.Option(metavar="COL", help="The log's time column, if it has one.")]
Type = Annotated[str | None, typer.Option(metavar="COL", help="The log's column of event types.")]
Target = Annotated[list[str] | None, typer.Option(metavar="VALUE", help="The type to predict; repeat it for several.")]
Weight = Annotated[str | None, typer.Option(metavar="COL", help="The log's ratings, quantities or watch time.")]
Items = Annotated[list[str] | None, typer.Option(metavar="P", help="A table of item attributes.")]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Config keys to set.")]
Nproc = Annotated[int, typer.Option("--nproc", min=1, metavar="N", help="Start this many ranks on this machine.")]
Device = Annotated[
    str, typer.Option(metavar="auto|cpu|cuda", help="Where the model computes. auto takes a GPU if any.")
]
AllowCustomHead = Annotated[bool, typer.Option("--allow-custom-head", help="Import the classes that a bundle names.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_LIST_OPTIONS = ("--data", "--valid", "--test", "--events", "--items", "--against", "--keep")


def spread_values(arguments: Sequence[str]) -> list[str]:
    """Rewrites `--keep a b` as `--keep a --keep b`, and likewise the files that a shell makes of a glob."""
    spread: list[str] = []
    for argument in arguments:
        last_option = spread[-2] if len(spread) > 1 else ""
        if last_option in _LIST_OPTIONS and _is_another_value(last_option, argument):
            spread.append(last_option)
        spread.append(argument)
    return spread


def _is_another_value(option: str, argument: str) -> bool:
    """Returns whether `argument` goes on with the list of `option`, and is no option, model, config or override."""
    if argument.startswith("-") or _is_model(argument):
        return False
    if option == "--keep":
        return "=" not in argument
    return os.path.exists(argument) and not argument.endswith((".yaml", ".yml", ".json"))


def _is_model(path: str) -> bool:
    return "://" in path or any(os.path.isfile(os.path.join(path, name)) for name in ("run.json", "bundle.json"))


def _is_override(argument: str) -> bool:
    key, sign, _ = argument.partition("=")
    return bool(sign) and "://" not in key and not os.path.isfile(argument)


def split_arguments(arguments: Sequence[str] | None) -> tuple[str | None, list[str]]:
    """Splits `[CONFIG] [key=value ...]` into the config, if there is one, and the overrides."""
    configs = [argument for argument in arguments or [] if not _is_override(argument)]
    if len(configs) > 1:
        raise UserError(
            f"Give one config at most, not {configs[0]!r} and {configs[1]!r}. Overrides look like key=value."
        )
    return next(iter(configs), None), [argument for argument in arguments or [] if argument not in configs]


def split_data_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Splits `P... [key=value ...]` into the locations and the overrides."""
    overrides = [argument for argument in arguments[1:] if "=" in argument and not os.path.exists(argument)]
    return [argument for argument in arguments if argument not in overrides], overrides


def start_ranks(count: int) -> None:
    """Runs this command again in `count` processes and exits as they do, unless this is one of them.

    Under `srun` the ranks of all tasks make one job.
    """
    if count > 1 and "RANK" not in os.environ:
        from jagline.trainer.runtime.launch import launch

        raise typer.Exit(launch(count, sys.argv[1:]))
    take_rank_from_slurm()


def show(result: Any) -> None:
    """Prints a result to stdout, once however many ranks run: text as it is, anything else as JSON."""
    if os.environ.get("RANK", "0") == "0":
        print(printable(result) if isinstance(result, str) else json.dumps(result, indent=2), flush=True)
