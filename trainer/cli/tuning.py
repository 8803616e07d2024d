"""`jagline tune`."""

from typing import Annotated

import typer

from jagline.trainer.cli import options
from jagline.trainer.cli.options import show


def tune(
    out: Annotated[str, typer.Option("--out", metavar="FOLDER", help="The search's folder. FOLDER/best is a run.")],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[CONFIG] [KEY=VALUE]...", help="A YAML file or a recipe's name, and keys to set."),
    ] = None,
    data: Annotated[
        list[str] | None, typer.Option(metavar="P", help="Training rows: a file, folder, glob or URI.")
    ] = None,
    valid: Annotated[
        list[str] | None, typer.Option(metavar="P", help="Validation rows. Split off --data if not given.")
    ] = None,
    label: options.Labels = None,
    trials: Annotated[int, typer.Option(min=1, metavar="N", help="Trials in all, with the default as the first.")] = 20,
    space: Annotated[
        str | None, typer.Option(metavar="F", help="A YAML file of the keys to vary, with their choices or ranges.")
    ] = None,
    json: options.Json = False,
) -> None:
    """Search for better settings on the validation rows, or resume the search in --out."""
    from jagline.trainer.tuning import api, results

    config, overrides = options.split_arguments(arguments)
    try:
        result = api.tune(
            config, overrides, out=out, data=data or None, valid=valid or None, label=label, trials=trials, space=space
        )
    except KeyboardInterrupt as interrupt:
        raise typer.Exit(getattr(interrupt, "exit_code", 130)) from None
    if json:
        return show(result)
    show(results.describe(result))
    show(f"Best: trial {result['best']}, the run {out}/best. Beside it are {results.TABLE} and {results.PLOT}.")
