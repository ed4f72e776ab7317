"""Small files that unpack to far too much, and files without end, are refused by a stated limit."""

import gzip
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from blockzoo import BlockzooError
from blockzoo.data.readers import bounds, parquet_pages, parquet_sizes, read_rows
from blockzoo.options.data import SourceOptions


def first_rows(path, count=None):
    return [row for _, row in islice(read_rows(path, SourceOptions()), count)]


def repeated(text, count):
    return pa.DictionaryArray.from_arrays(pa.array([0] * count, pa.int32()), pa.array([text]))


def write_parquet(path, columns, **options):
    pq.write_table(pa.table(columns), path, compression="zstd", store_schema=False, **options)
    return path


@pytest.mark.parametrize("length", [2_000_000, 18_000_000])
def test_a_long_value_that_many_parquet_rows_share(tmp_path, length):
    file = write_parquet(tmp_path / "a.parquet", {"text": repeated("z" * length, 300)})
    with pytest.raises(BlockzooError, match=r"a\.parquet, row 1 .*limit of 200 times"):
        first_rows(file, 1)


def test_a_long_value_that_one_list_repeats_is_refused_before_it_is_unpacked(tmp_path):
    turns = pa.StructArray.from_arrays([repeated("z" * 10**6, 300)], ["content"])
    file = write_parquet(tmp_path / "a.parquet", {"messages": pa.ListArray.from_arrays([0, 1, 300], turns)})
    with pytest.raises(BlockzooError, match="limit of 64 MiB"):
        parquet_sizes.rows_at_a_time(file, pq.read_metadata(file), 0)


def test_one_huge_list_among_empty_ones_is_refused_before_it_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_sizes, "MAX_BYTES", 2**20)
    file = write_parquet(tmp_path / "a.parquet", {"ids": [[7] * 10**6, *[[]] * 999]})
    with pytest.raises(BlockzooError, match="A row unpacks"):
        parquet_sizes.rows_at_a_time(file, pq.read_metadata(file), 0)


def test_pages_that_unpack_too_far(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet_sizes, "MAX_PAGES", 2**20)
    file = write_parquet(tmp_path / "a.parquet", {"text": ["z" * 10**4] * 200}, use_dictionary=False)
    with pytest.raises(BlockzooError, match="limit of 1 MiB or 32 times"):
        first_rows(file, 1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_dictionary": False, "data_page_version": "2.0", "write_page_checksum": True},
        {"dictionary_pagesize_limit": 500, "row_group_size": 170},
        {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}},
    ],
)
def test_every_layout_of_pages_is_read_whole(tmp_path, monkeypatch, options):
    monkeypatch.setattr(parquet_sizes, "MAX_BYTES", 2000)  # so that batches are small, and lists are measured
    written = [{"text": f"row {n}" * (n % 9), "tags": [{"tag": f"t{n % 5}"}] * (n % 4), "n": n} for n in range(400)]
    table = pa.Table.from_pylist(written)
    file = write_parquet(tmp_path / "a.parquet", table, data_page_size=200, write_batch_size=16, **options)
    assert first_rows(file) == written
    chunk = pq.read_metadata(file).row_group(0).column(0)
    with file.open("rb") as opened:
        pages = list(parquet_pages.pages_of(opened, chunk))
    assert sum(page.values for page in pages if page.kind != "dictionary") == chunk.num_values
    headers = chunk.total_compressed_size - sum(page.stored for page in pages)
    assert sum(page.unpacked for page in pages) + headers == chunk.total_uncompressed_size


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


@pytest.mark.parametrize("line", [b"z" * 100_000 + b"\n", b"\n"], ids=["long", "empty"])
def test_gzip_that_unpacks_to_long_or_empty_lines(tmp_path, line):
    (file := tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"text\nfirst\n" + line * (40_000_000 // len(line)), 6))
    with pytest.raises(BlockzooError, match="limit of 200 times"):
        first_rows(file, 1)


def test_gzip_of_ordinary_rows_may_repeat_them(tmp_path):
    (file := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"text": "again"}\n' * 2_000_000, 6))
    assert first_rows(file, 2) == [{"text": "again"}] * 2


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
        ("a.md", "|text|\n|-|\n", "\n", "|a|\n"),
    ],
)
def test_the_gap_between_two_rows_has_a_limit(tmp_path, monkeypatch, name, start, filler, row):
    monkeypatch.setattr(bounds, "MAX_GAP_LINES", 50)
    monkeypatch.setattr(bounds, "MAX_GAP_CHARACTERS", 5000)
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


def test_gzip_of_short_lines_has_an_overall_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(bounds, "STRETCH", 2**22)
    monkeypatch.setattr(bounds, "MAX_REPETITION", 2**24)
    row = b'"' + (b"z" * 90 + b"\n") * 50_000 + b'"\n'
    (file := tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"text\nfirst\n" + row * 12, 6))
    with pytest.raises(BlockzooError, match="limit of 200 times"):
        first_rows(file, 1)


def test_parquet_has_an_overall_limit_and_short_rows_may_repeat(tmp_path):
    file = write_parquet(tmp_path / "a.parquet", {"text": repeated("z" * 50_000, 4000)})
    with pytest.raises(BlockzooError, match=r"row 1 .*limit of 2,000 times"):
        first_rows(file, 1)
    assert first_rows(write_parquet(file, {"text": repeated("again", 10**6)}), 2) == [{"text": "again"}] * 2
