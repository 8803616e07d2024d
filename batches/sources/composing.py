"""Brings text into Unicode's composed form, NFC.

Depending on the program that wrote it, `é` is one character or two.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jagline.batches.encode.arrays import is_list, is_text
from jagline.batches.sources.plain import with_values

# Text below U+0300 is always composed, and in UTF-8 all of its bytes lie below this one.
_FIRST_MARK_BYTE = 0xCC
# This matches valid UTF-8, as RFC 3629 defines it. Other bytes, such as those of a UUID, are left as they are.
_UTF8 = (
    r"^(?:[\x00-\x7f]|[\xc2-\xdf][\x80-\xbf]|(?:\xe0[\xa0-\xbf]|[\xe1-\xec\xee\xef][\x80-\xbf]|\xed[\x80-\x9f])[\x80-\xbf]"
    r"|(?:\xf0[\x90-\xbf]|[\xf1-\xf3][\x80-\xbf]|\xf4[\x80-\x8f])[\x80-\xbf]{2})*$"
)


def composed(values: pa.Array) -> pa.Array:
    """Returns text, lists of text or dictionaries of text in NFC, with the same type. Other arrays are unchanged."""
    if isinstance(values, pa.DictionaryArray):
        dictionary = values.dictionary
        entries = composed(dictionary)
        return values if entries is dictionary else pa.DictionaryArray.from_arrays(values.indices, entries, safe=False)
    if is_list(values.type) and is_text(values.type.value_type):
        flat = values.flatten()
        items = composed(flat)
        return values if items is flat else with_values(values, items).cast(values.type)
    if not is_text(values.type) or not len(values) or _bytes(values).max(initial=0) < _FIRST_MARK_BYTE:
        return values
    valid = pc.match_substring_regex(values.cast(pa.large_binary()), _UTF8)
    text = pc.if_else(valid, values, pa.scalar(None, values.type)).cast(pa.large_string())
    return pc.coalesce(pc.utf8_normalize(text, "NFC").cast(values.type), values)


def _bytes(text: pa.Array) -> np.ndarray:
    _, offset_buffer, data = text.buffers()
    offset_type = np.int32 if text.type in (pa.string(), pa.binary()) else np.int64
    offsets = np.frombuffer(offset_buffer, offset_type, text.offset + len(text) + 1)
    return np.frombuffer(data or b"", np.uint8)[offsets[text.offset] : offsets[-1]]
