"""The columns that Hive and Spark keep in folder names: `day=2024-05-01/country=de/part-0.parquet`."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.sources import cells
from jagline.batches.sources.bounds import Bounds
from jagline.batches.sources.files import DataFile
from jagline.configs.section import Spellings

if TYPE_CHECKING:
    from jagline.batches.sources.condition import Condition


def partition_columns(
    files: Sequence[DataFile], filled: Sequence[int], stored: Collection[str], text_columns: Collection[str]
) -> tuple[dict[str, pa.Array], dict[str, str]]:
    """Returns each folder column with one value per file, and the reason for each one that is unusable.

    A folder column is unusable if some of the `filled` files, those with rows, lack it. A column that the files
    themselves hold (`stored`) overrides a folder's name.
    """
    taken = {name.casefold() for name in stored}
    as_text = {name.casefold() for name in text_columns}
    columns = {}
    skipped = {}
    for key in dict.fromkeys(key for index in filled for key in files[index].partition):
        if key.casefold() in taken:
            continue
        if lacking := next((files[index] for index in filled if key not in files[index].partition), None):
            skipped[key] = f"it comes from folder names, and {lacking.name} is in no {key}=... folder"
            continue
        values = pa.array([file.partition.get(key) for file in files], pa.string())
        columns[key] = values if key.casefold() in as_text else _typed(values)
    return columns, skipped


class PrunedFiles(NamedTuple):
    files: list[DataFile]  # never empty, so that there is always a schema
    condition_columns: set[str]  # the folder columns that the condition uses
    # These folder columns are text over all files. They must stay so, even if the files left spell only numbers.
    text_columns: list[str]


def files_that_may_match(
    files: Sequence[DataFile], condition: "Condition", text_columns: Collection[str]
) -> PrunedFiles:
    """Leaves out the files whose folder names show that none of their rows matches."""
    columns, _ = partition_columns(files, range(len(files)), (), text_columns)
    spellings = Spellings(columns)
    folder_keys = {name: key for name in condition.columns if (key := spellings.find(name))}
    verdict = condition.judge(
        {name: Bounds.of_constants(columns[key]) for name, key in folder_keys.items()}, len(files)
    )
    chosen = [file for file, may_match in zip(files, verdict.some, strict=True) if may_match]
    texts = [key for key, values in columns.items() if values.type == pa.string()]
    return PrunedFiles(chosen or list(files[:1]), set(folder_keys.values()), texts)


def _typed(values: pa.Array) -> pa.Array:
    """Converts folder values to integers, floats, booleans or dates if all of them are such.

    Otherwise they stay text.
    """

    def all_fit(pattern: str) -> bool:
        return not cells.fits(values, pattern).false_count

    try:
        if all_fit(r"-?(?:0|[1-9]\d*)|0\d"):  # As in Spark, month=01 and hour=07 are numbers, but 007 is an ID.
            return values.cast(pa.int64())
        if all_fit(cells.POINT.pattern):
            return cells.POINT(values)
        if all_fit(cells.BOOLEAN):
            return pc.equal(pc.ascii_lower(values), "true")
        dates = cells.ISO_DATE(values)
        return dates if dates.null_count == values.null_count else values
    except pa.ArrowInvalid:
        return values
