"""Runs DuckDB over the Parquet copies of a log, within a limit on its memory."""

import glob
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa

from jagline.configs.common.errors import UserError

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

DEFAULT_MEMORY = 1 << 30
_CHUNK_ROWS = 1 << 16


@contextmanager
def database(files: Sequence[Path], spill: Path, memory: int | None, threads: int) -> Iterator["DuckDBPyConnection"]:
    """Opens DuckDB with these files as the view `events`. Beyond `memory` bytes, it spills to the folder `spill`."""
    if find_spec("duckdb") is None:  # An install for serving alone leaves it out.
        raise UserError('Reading a log needs DuckDB. Run: pip install "duckdb>=1.5"')
    import duckdb

    limit = memory or DEFAULT_MEMORY
    settings = {
        "memory_limit": f"{limit}B",
        "temp_directory": str(spill),
        "threads": max(min(threads, limit >> 27), 1),  # Each thread needs about 128 MiB of buffers.
        "autoinstall_known_extensions": False,
    }
    try:
        with duckdb.connect(config=settings) as connection:  # type: ignore[arg-type]
            connection.execute("SET enable_progress_bar = false")
            view(connection, "events", files)
            yield connection
    except duckdb.OutOfMemoryException:
        raise UserError(f"Sorting the log needs more than its {limit >> 20:,} MiB. Raise events.memory.") from None
    except duckdb.IOException as error:
        raise UserError(f"Cannot sort the log in {spill.parent}: {error}") from None


def view(connection: "DuckDBPyConnection", name: str, files: Sequence[Path]) -> None:
    """Creates a view over these Parquet files."""
    paths = [glob.escape(str(file.resolve())) for file in files]
    connection.read_parquet(paths, union_by_name=True, hive_partitioning=False).create_view(name)


def chunks(connection: "DuckDBPyConnection", query: str, parameters: Sequence[object] = ()) -> Iterator[pa.RecordBatch]:
    """Yields a query's result in batches of bounded size."""
    yield from connection.sql(query, params=list(parameters) or None).to_arrow_reader(_CHUNK_ROWS)
