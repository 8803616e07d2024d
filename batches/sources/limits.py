"""The stated limits on input. Each is far above real use, and turns a hang or running out of memory into a message."""

import pyarrow as pa
import pyarrow.compute as pc

from jagline.configs.common.errors import UserError

MAX_COLUMNS = 20_000
MAX_NESTING = 32
MAX_LIST_LENGTH = 1_000_000
MAX_LINE_BYTES = 16 << 20
MAX_FOOTER_BYTES = 1 << 30


def check_columns(count: int, where: str) -> None:
    if count > MAX_COLUMNS:
        raise UserError(
            f"There are {count:,} columns in {where}, and the limit is {MAX_COLUMNS:,}. "
            "Drop some, or gather related ones into a list column."
        )


def check_list_lengths(array: pa.Array, column: str, where: str) -> None:
    if not isinstance(array, pa.ListArray | pa.LargeListArray) or len(array.values) <= MAX_LIST_LENGTH:
        return
    check_list_length(pc.max(array.value_lengths()).as_py() or 0, column, where)


def check_list_length(longest: int, column: str, where: str, exact: bool = True) -> None:
    if longest > MAX_LIST_LENGTH:
        raise UserError(
            f"Column {column!r} of {where} has a list of {'' if exact else 'about '}{longest:,} values, and the limit "
            f"is {MAX_LIST_LENGTH:,}. Shorten it, or add the column to data.ignore."
        )
