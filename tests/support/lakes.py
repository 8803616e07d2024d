"""Delta and Iceberg tables, with the kinds of deletes that Spark writes and the Python clients do not."""

import json
import struct
import uuid
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq


def _bitmap(positions):
    """A portable 64-bit Roaring bitmap behind its magic number, framed by its length and checksum."""
    from pyroaring import BitMap

    body = struct.pack("<IQI", 1681511377, 1, 0) + BitMap(positions).serialize()
    return struct.pack(">I", len(body)) + body + struct.pack(">I", zlib.crc32(body))


def delta_commit(folder, *actions):
    log = Path(folder, "_delta_log")
    version = max(int(path.stem) for path in log.glob("*.json")) + 1
    (log / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


def delta_deletion_vector(folder, positions, cardinality=None):
    """Deletes these rows of each file that the table's first commit added."""
    actions = []
    first_commit = map(json.loads, Path(folder, "_delta_log", f"{0:020}.json").read_text().splitlines())
    for add in (action["add"] for action in first_commit if "add" in action):
        path = Path(folder, f"deletion_vector_{uuid.uuid4()}.bin")
        path.write_bytes(b"\x01" + _bitmap(positions))
        vector = {
            "storageType": "p",
            "pathOrInlineDv": path.as_uri(),
            "offset": 1,
            "sizeInBytes": len(_bitmap(positions)) - 8,
            "cardinality": cardinality or len(positions),
        }
        actions += [{"remove": {"path": add["path"], "dataChange": True}}, {"add": add | {"deletionVector": vector}}]
    delta_commit(folder, *actions)


def delta_rename_and_add(folder, old, new, added):
    """Renames a column of a table with column mapping, and adds one of text."""
    first_commit = map(json.loads, Path(folder, "_delta_log", f"{0:020}.json").read_text().splitlines())
    metadata = next(action["metaData"] for action in first_commit if "metaData" in action)
    schema = json.loads(metadata["schemaString"].replace(f'"name":"{old}"', f'"name":"{new}"'))
    mapping = {"delta.columnMapping.id": 99, "delta.columnMapping.physicalName": "col-99"}
    schema["fields"].append({"name": added, "type": "string", "nullable": True, "metadata": mapping})
    metadata["configuration"]["delta.columnMapping.maxColumnId"] = "99"
    delta_commit(folder, {"metaData": metadata | {"schemaString": json.dumps(schema)}})


def iceberg_catalog(folder, **properties):
    from pyiceberg.catalog.sql import SqlCatalog

    catalog = SqlCatalog(
        "lake", **{"uri": f"sqlite:///{folder}/catalog.db", "warehouse": f"file://{folder}"} | properties
    )
    catalog.create_namespace_if_not_exists("shop")
    return catalog


def iceberg_folder(table):
    return table.location().removeprefix("file://")


def iceberg_delete_file(table, positions, kind="positions"):
    """Commits a file that deletes these rows of each live data file: `positions`, a `vector` or `equality`."""
    from pyiceberg.manifest import (
        DataFile,
        DataFileContent,
        FileFormat,
        ManifestContent,
        ManifestEntry,
        ManifestEntryStatus,
        ManifestWriterV2,
    )
    from pyiceberg.table.snapshots import Operation
    from pyiceberg.table.update.snapshot import _FastAppendFiles

    by_spec = {}
    for task in table.scan().plan_files():
        path = Path(iceberg_folder(table), "data", f"{uuid.uuid4()}-deletes")
        if kind == "vector":
            blob = {"type": "deletion-vector-v1", "fields": [], "snapshot-id": -1, "sequence-number": -1, "offset": 4}
            blob |= {"length": len(_bitmap(positions)), "properties": {"referenced-data-file": task.file.file_path}}
            footer = json.dumps({"blobs": [blob]}).encode()
            path.write_bytes(
                b"PFA1" + _bitmap(positions) + b"PFA1" + footer + struct.pack("<II", len(footer), 0) + b"PFA1"
            )
        else:
            pq.write_table(pa.table({"file_path": [task.file.file_path] * len(positions), "pos": positions}), path)
        file = DataFile.from_args(
            content=DataFileContent.EQUALITY_DELETES if kind == "equality" else DataFileContent.POSITION_DELETES,
            file_path=f"file://{path}",
            file_format=FileFormat.PUFFIN if kind == "vector" else FileFormat.PARQUET,
            partition=task.file.partition,
            record_count=len(positions),
            file_size_in_bytes=path.stat().st_size,
        )
        by_spec.setdefault(task.file.spec_id, []).append(file)

    class DeleteManifest(ManifestWriterV2):
        def content(self):
            return ManifestContent.DELETES

        @property
        def _meta(self):
            return super()._meta | {"content": "deletes"}

    class Deletes(_FastAppendFiles):
        def _manifests(self):
            manifests = []
            for spec_id, files in by_spec.items():
                spec = table.specs()[spec_id]
                output = self.new_manifest_output()
                with DeleteManifest(spec, table.schema(), output, self.snapshot_id, "gzip") as writer:
                    for file in files:
                        status = ManifestEntryStatus.ADDED
                        writer.add(ManifestEntry.from_args(status=status, snapshot_id=self.snapshot_id, data_file=file))
                manifests.append(writer.to_manifest_file())
            return [*manifests, *self._existing_manifests()]

    with table.transaction() as transaction:
        Deletes(Operation.DELETE, transaction, table.io).commit()
