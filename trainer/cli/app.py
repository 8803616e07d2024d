"""The entry point."""

import io
import sys
from collections.abc import Callable

import typer

from jagline.trainer.cli import doctor, insight, ranking, retrieval, runs, serving, training, tuning

app = typer.Typer(
    help="Train ranking and recommendation models, with TorchRec and FBGEMM.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_COMMANDS: tuple[Callable[..., None], ...] = (
    training.demo,
    training.train,
    training.init,
    tuning.tune,
    ranking.prepare,
    runs.evaluate,
    runs.predict,
    runs.explain,
    retrieval.recommend,
    runs.audit,
    *insight.COMMANDS,
    *serving.COMMANDS,
    doctor.doctor,
)
for command in _COMMANDS:
    app.command()(command)


def main() -> None:
    """Runs the command line, and exits with the command's status."""
    from jagline.trainer.cli.options import spread_values
    from jagline.trainer.runtime.console import configure_logging
    from jagline.trainer.runtime.failures import fail, leave
    from jagline.trainer.runtime.machine import collect_less_often, tune_allocators

    if isinstance(sys.stdout, io.TextIOWrapper):  # results name columns, whatever the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    tune_allocators()
    collect_less_often()
    configure_logging()
    try:
        app(spread_values(sys.argv[1:]), prog_name="jagline")
    except SystemExit as end:
        if not isinstance(end.code, int | None):
            raise
        leave(end.code or 0)
    except Exception as error:
        fail(error)
