"""Small files that unpack to far too much, and files without end, are refused by a stated limit."""

import gzip
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from blockzoo import BlockzooError
from blockzoo.data.readers import parquet, read_rows, skipped
from blockzoo.options.data import SourceOptions


def first_rows(path, count=None):
    return [row for _, row in islice(read_rows(path, SourceOptions()), count)]


def repeated(text, count):
    return pa.DictionaryArray.from_arrays(pa.array([0] * count, pa.int32()), pa.array([text]))


def write_parquet(path, columns, **options):
    pq.write_table(pa.table(columns), path, compression="zstd", store_schema=False, **options)
    return path


def test_a_long_value_that_many_parquet_rows_share_is_unpacked_once(tmp_path):
    file = write_parquet(tmp_path / "a.parquet", {"text": repeated("z" * 10**6, 300)})
    before, rows = pa.total_allocated_bytes(), read_rows(file, SourceOptions())
    assert next(rows)[1] == {"text": "z" * 10**6}
    assert pa.total_allocated_bytes() - before < 10**7


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["a", "b", "z" * 2**21], "row 3 .*larger than the limit"),
        (["a", "z" * 2**22], "row 1 .*larger than the limit"),
        (pa.ListArray.from_arrays([0, 1, 300], repeated("z" * 10**4, 300)), "row 1 .*larger than the limit"),
        (["a"] * 99 + ["z" * 2**23], "row 1 .*limit of 4 MiB and 100 times"),
        ([[7] * 10**6, *[[]] * 999], "row 1 .*limit of 4 MiB and 100 times"),
    ],
    ids=["when it is read", "by the average", "a list of one entry", "a huge page", "a huge list"],
)
def test_an_oversized_parquet_row_is_refused(tmp_path, monkeypatch, column, message):
    monkeypatch.setattr(parquet, "MAX_ROW_BYTES", 2**20)
    monkeypatch.setattr(parquet, "MAX_GROUP_BYTES", 2**22)
    with pytest.raises(BlockzooError, match=message):
        first_rows(write_parquet(tmp_path / "a.parquet", {"text": column}))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dictionary": False, "data_page_version": "2.0", "write_page_checksum": True},
        {"dictionary_pagesize_limit": 500, "row_group_size": 170},
        {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}},
    ],
)
def test_every_layout_of_pages_is_read_whole(tmp_path, options):
    written = [{"text": f"row {n}" * (n % 9), "tags": [{"tag": f"t{n % 5}"}] * (n % 4), "n": n} for n in range(400)]
    written[1]["tags"], written[2]["tags"] = None, [None, {}]
    table = pa.Table.from_pylist(written)
    file = write_parquet(tmp_path / "a.parquet", table, data_page_size=200, write_batch_size=16, **options)
    assert first_rows(file) == written


def test_a_flipped_bit_in_parquet_is_refused_or_read_but_never_crashes(tmp_path):
    file = write_parquet(tmp_path / "a.parquet", {"text": ["a", "b"], "tags": [["c"], []]})
    whole, refusals = file.read_bytes(), []
    for at, byte in enumerate(whole):
        file.write_bytes(whole[:at] + bytes([byte ^ 1]) + whole[at + 1 :])
        try:
            first_rows(file)
        except BlockzooError as error:
            refusals.append(str(error))
    assert len(refusals) > len(whole) / 10
    assert all(refusal.startswith(str(file)) for refusal in refusals)


@pytest.mark.parametrize(("name", "start"), [("a.csv.gz", b"text\n"), ("a.jsonl.gz", b'{"text": "')])
def test_gzip_that_unpacks_to_one_huge_row(tmp_path, name, start):
    (file := tmp_path / name).write_bytes(gzip.compress(start) + gzip.compress(b"z" * 2**20) * 1000)
    with pytest.raises(BlockzooError, match="limit of 16,777,216 characters"):
        first_rows(file, 1)


@pytest.mark.parametrize(
    ("name", "start", "filler", "row"),
    [
        ("a.jsonl", "", "\n", '{"text": "a"}\n'),
        ("a.jsonl", "", "# note\n", '{"text": "a"}\n'),
        ("a.jsonl", "", " " * 100, '{"text": "a"}\n'),
        ("a.json", "", "[]", '[{"text": "a"}]'),
        ("a.csv", "text\n", ",,\n", "a\n"),
        ("a.csv", "text\n", "text\n", "a\n"),
        ("a.tsv", "text\n", "\n", '"a"\n'),
    ],
)
def test_the_gap_between_two_rows_has_a_limit(tmp_path, monkeypatch, name, start, filler, row):
    monkeypatch.setattr(skipped, "MAX_GAP_LINES", 50)
    monkeypatch.setattr(skipped, "MAX_GAP_CHARACTERS", 5000)
    (file := tmp_path / name).write_text(start + (filler * 20 + row) * 10)
    assert first_rows(file) == [{"text": "a"}] * 10
    file.write_text(start + row + filler * 60 + row)
    with pytest.raises(BlockzooError, match="no row has come within the limit of 50 lines"):
        first_rows(file)


@pytest.mark.parametrize(("start", "message"), [("text,id\n", "line 2: .*limit of .* delimiters"), ("", "no header")])
def test_a_line_of_very_many_delimiters(tmp_path, start, message):
    (file := tmp_path / "a.csv").write_text(start + "z," * 3_000_000)
    with pytest.raises(BlockzooError, match=message):
        first_rows(file)


def test_short_parquet_rows_may_repeat(tmp_path):
    file = write_parquet(tmp_path / "a.parquet", {"text": repeated("again", 10**6)})
    assert first_rows(file, 2) == [{"text": "again"}] * 2
