"""The columns that Hive and Spark keep in folder names: `day=2024-05-01/country=de/part-0.parquet`."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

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
    """Each folder column with one value per file, and the reasons for those that only some `filled` files have.

    A column that the files themselves hold (`stored`) wins over a folder name.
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


def files_that_may_match(
    files: Sequence[DataFile], condition: "Condition", text_columns: Collection[str]
) -> tuple[list[DataFile], set[str], list[str]]:
    """Returns at least one file, the folder columns that the condition asks about, and those that are text.

    Fewer files might spell only numbers where all of them together spell text.
    """
    columns, _ = partition_columns(files, range(len(files)), (), text_columns)
    spellings = Spellings(columns)
    asked = {name: key for name in condition.columns if (key := spellings.find(name))}
    verdict = condition.judge({name: Bounds.of_constants(columns[key]) for name, key in asked.items()}, len(files))
    chosen = [file for file, may_match in zip(files, verdict.some, strict=True) if may_match]
    texts = [key for key, values in columns.items() if values.type == pa.string()]
    return chosen or list(files[:1]), set(asked.values()), texts


def _typed(values: pa.Array) -> pa.Array:
    def all_fit(pattern: str) -> bool:
        return not cells.fits(values, pattern).false_count

    try:
        if all_fit(r"-?(?:0|[1-9]\d*)|0\d"):  # month=01 and hour=07 are numbers, as they are for Spark; 007 is an ID
            return values.cast(pa.int64())
        if all_fit(cells.POINT.pattern):
            return cells.POINT(values)
        if all_fit(cells.BOOLEAN):
            return pc.equal(pc.ascii_lower(values), "true")
        dates = cells.ISO_DATE(values)
        return dates if dates.null_count == values.null_count else values
    except pa.ArrowInvalid:
        return values
