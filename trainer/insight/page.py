"""`jagline report`: one self-contained HTML page about a run."""

import html
import logging
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jagline.configs.common.errors import UserError
from jagline.configs.common.store_path import Location
from jagline.trainer import text
from jagline.trainer.insight.record import RunRecord
from jagline.trainer.runs.files import write_file
from jagline.trainer.runs.inputs import Data, PathLike
from jagline.trainer.runtime.console import configure_logging, printable
from jagline.trainer.storage.locations import LocationLike, location
from jagline.trainer.tasks.metrics.registry import title as metric_title

log = logging.getLogger("jagline")


@dataclass(frozen=True)
class Report:
    """The page that `report` returns. A notebook shows it when it is the last value of a cell.

    Attributes:
        name: The name of the run's folder.
        html: The whole page, which has no script and links to nothing.

    Example:
        ```python
        from jagline.trainer import report, train

        rows = [{"age": age % 60, "bought": age % 60 > 40} for age in range(600)]
        train(data=rows, label="bought", out="runs/saved")
        report("runs/saved").save("saved.html")
        ```
    """

    name: str
    html: str = field(repr=False)

    def save(self, out: LocationLike) -> Location:
        """Writes the page.

        Args:
            out: A file or a URI. An HTML file that is there already is replaced.

        Returns:
            Where the page was written.

        Raises:
            UserError: If `out` is a folder, or a file of another kind.
        """
        path = _page_location(out)
        write_file(path, self.html)
        return path

    def _repr_html_(self) -> str:
        # The frame keeps the page's styles from reaching the notebook's own.
        style = "width: 100%; height: 800px; border: 0; resize: vertical"
        return f'<iframe title="jagline report" sandbox style="{style}" srcdoc="{html.escape(self.html)}"></iframe>'


def report(run: PathLike, data: Data = None, out: LocationLike | None = None) -> Report:
    """Makes one HTML page about a run: its figures and curves, what the model has learned, and where the time went.

    Args:
        run: A run, finished or not.
        data: Labelled rows, or a log for a run on a log. The page then headlines their figures, and takes its
            importance, slices and explained rows from them. By default it is about the run's held-out rows.
        out: A file or URI to write the page to. By default nothing is written.

    Returns:
        The page, which shows itself in a notebook and has a method `save`.

    Raises:
        UserError: If `run` is not a run, `data` lacks a column, `out` exists and is not an HTML file, or the extra
            `report` is not installed.

    Example:
        ```python
        from jagline.trainer import report, train

        rows = [{"age": age % 60, "bought": age % 60 > 40} for age in range(600)]
        train(data=rows, label="bought", out="runs/reported")
        report("runs/reported", out="reported.html")
        ```
    """
    configure_logging()
    if missing := [name for name in ("matplotlib", "jinja2") if find_spec(name) is None]:
        raise UserError(
            f"A report needs {' and '.join(missing)} (the extra `report`). Run: pip install {' '.join(missing)}"
        )
    record = RunRecord(run)
    path = None if out is None else _page_location(out)  # A wrong one is refused before the work begins.
    from jagline.trainer.insight.content import report_content

    content = report_content(record, data)
    for note in content["notes"]:
        log.warning("%s", note)
    page = Report(content["name"], _render(content))
    if path is not None:
        page.save(path)
    return page


def write_report(run: PathLike, data: Data = None, out: LocationLike | None = None) -> Location:
    """Writes the report to `out`, or else into the run, as the command does. Returns where it is."""
    path = location(out or location(run) / "report.html")
    report(run, data, path)
    return path


def _page_location(out: LocationLike) -> Location:
    path = location(out)
    if path.is_dir() or (path.is_file() and path.suffix.lower() not in (".html", ".htm")):
        raise UserError(f"--out {path} exists and is not an HTML page, so it stays as it is. Name a .html file.")
    return path


def _render(content: dict[str, Any]) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Markup is a subclass of str, and must stay as it is.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters |= {"percent": text.percent, "size": text.size, "figure": text.figure, "metric": metric_title}
    return environment.get_template("page.html").render(content)
