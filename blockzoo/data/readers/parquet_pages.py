"""List the pages of a Parquet column from their headers, without unpacking them. pyarrow does not show pages."""

from collections.abc import Iterator
from typing import IO, Any, Literal, NamedTuple

# The numbers below are those of parquet.thrift.
_DATA, _DICTIONARY, _DATA_V2 = 0, 2, 3
_INDEXED_ENCODINGS = (2, 8)  # PLAIN_DICTIONARY and RLE_DICTIONARY
_PREFIXED_ENCODING = 7  # DELTA_BYTE_ARRAY

# "indexed" values point into the column's dictionary, and "prefixed" ones repeat a part of the value before them.
Kind = Literal["dictionary", "indexed", "prefixed", "plain"]


class Page(NamedTuple):
    kind: Kind
    values: int
    stored: int  # bytes in the file
    unpacked: int  # bytes after decompression


def pages_of(file: IO[bytes], chunk: Any) -> Iterator[Page]:
    """`chunk` is the `ColumnChunkMetaData` of one column in one row group. Raises ValueError if a header is damaged."""
    position = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    values_left = chunk.num_values
    while values_left > 0:
        file.seek(position)
        match _struct(file):
            case {1: int(page_type), 2: int(unpacked), 3: int(stored), **details} if min(stored, unpacked) >= 0:
                position = file.tell() + stored
            case _:
                raise ValueError("a page has no size")
        if page_type in (_DATA, _DICTIONARY, _DATA_V2):
            page = Page(*_contents(details), stored, unpacked)
            values_left -= 0 if page.kind == "dictionary" else page.values
            yield page


def _contents(details: dict[int, Any]) -> tuple[Kind, int]:
    match details:
        case {7: {1: int(values)}} if values >= 0:
            return "dictionary", values
        case {5: {1: int(values), 2: encoding}} | {8: {1: int(values), 4: encoding}} if values >= 0:
            if encoding in _INDEXED_ENCODINGS:
                return "indexed", values
            return "prefixed" if encoding == _PREFIXED_ENCODING else "plain", values
    raise ValueError("a page has no count of its values")


def _struct(file: IO[bytes]) -> dict[int, Any]:
    """The numbers and structs in a struct of Thrift's compact protocol, by the number of their field."""
    fields: dict[int, Any] = {}
    number = 0
    while tag := _byte(file):
        step, kind = divmod(tag, 16)
        number = number + step if step else _integer(file)
        if kind in (4, 5, 6):
            fields[number] = _integer(file)
        elif kind == 8:  # a string
            file.seek(_varint(file), 1)
        elif kind == 12:
            fields[number] = _struct(file)
        elif kind not in (1, 2):  # true and false have no bytes of their own
            raise ValueError("a page has a damaged header")
    return fields


def _integer(file: IO[bytes]) -> int:
    zigzag = _varint(file)
    return (zigzag >> 1) ^ -(zigzag & 1)


def _varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = _byte(file)
        value |= (byte & 127) << shift
        if byte < 128:
            return value
    raise ValueError("a page has a damaged header")


def _byte(file: IO[bytes]) -> int:
    if not (byte := file.read(1)):
        raise ValueError("it ends inside a page")
    return byte[0]
