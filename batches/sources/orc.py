"""Reads ORC files by copying them, stripe by stripe, to temporary Parquet files."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Collection, Sequence

import pyarrow as pa
import pyarrow.orc
import pyarrow.parquet as pq

from jagline.batches.sources.base import SourceFile
from jagline.batches.sources.files import DataFile, brief, for_each
from jagline.batches.sources.parquet import ParquetSource
from jagline.configs.common.errors import UserError


class OrcSource(ParquetSource):
    def __init__(self, name: str, files: Sequence[DataFile], text_columns: Collection[str] = ()) -> None:
        folder = tempfile.mkdtemp(prefix="jagline-orc-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        self._originals = list(files)
        copies = [_copy(file, os.path.join(folder, str(number))) for number, file in enumerate(files)]
        super().__init__(name, copies, text_columns)
        self.files = [
            SourceFile(original.name, copy.rows, original.fingerprint)
            for original, copy in zip(files, self.files, strict=True)
        ]

    def check_unchanged(self) -> None:
        for_each(DataFile.check_unchanged, self._originals)


def _copy(file: DataFile, path: str) -> DataFile:
    try:
        with file.open() as stream, open(path, "wb") as out:
            file.remember(stream)
            if file.size or file.named:
                stripes = pyarrow.orc.ORCFile(stream)
                with pq.ParquetWriter(out, stripes.schema, compression="lz4") as writer:
                    for number in range(stripes.nstripes):
                        writer.write_batch(stripes.read_stripe(number))
    except (OSError, pa.ArrowException) as error:
        raise UserError(f"{file.name} is not readable ORC, or TMPDIR has no room for a copy: {brief(error)}.") from None
    return DataFile(file.name, path, None, file.partition, file.named)
