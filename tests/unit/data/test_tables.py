"""What pandas, pyarrow and `datasets` hold or write gives the rows that JSON Lines gives."""

import csv
import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st

import blockzoo
from blockzoo import BlockzooError
from blockzoo.data.readers import read_rows
from blockzoo.options.data import SourceOptions

PAIRS = [{"prompt": f"{number} doubled", "completion": str(2 * number)} for number in range(12)]


def call(**arguments):
    return {"role": "assistant", "tool_calls": [{"function": {"name": "book", "arguments": arguments}}]}


CALLS = [
    {"messages": [{"role": "user", "content": "Fly"}, call(city="Oslo", seat={"side": "left"})]},
    {"messages": [{"role": "user", "content": ""}, call(late=False, seat={"deck": "top"}, tags=["a", None]), call()]},
]


def rows(data, **options):
    return [row for _, row in read_rows(data, SourceOptions(**options))]


@pytest.mark.parametrize("indent", [0, 2])
@pytest.mark.parametrize("orient", ["columns", "records", "table"])
def test_pandas_orients(tmp_path, caplog, orient, indent):
    frame = pd.DataFrame(PAIRS).iloc[::-1]
    frame.to_json(tmp_path / "a.json", orient=orient, indent=indent, index=False if orient == "table" else None)
    assert rows(tmp_path / "a.json") == PAIRS[::-1]
    assert ("skipped" in caplog.text) == (orient == "table")  # its schema


def test_pandas_default_with_chats_and_with_other_names(tmp_path):
    pd.DataFrame(CALLS).to_json(tmp_path / "chats.json")
    assert rows(tmp_path / "chats.json") == CALLS
    pd.DataFrame({"body": ["a", "b"]}).to_json(tmp_path / "a.json")
    assert rows(tmp_path / "a.json", columns="text=body") == [{"body": "a"}, {"body": "b"}]


@pytest.mark.parametrize(
    "content",
    [
        *(pd.DataFrame(PAIRS).to_json(orient=orient) for orient in ("values", "index", "split")),
        pd.DataFrame(PAIRS[:2], index=["en", "de"]).to_json(),
        json.dumps(pd.DataFrame(PAIRS).to_dict("list")),
    ],
    ids=["values", "index", "split", "named rows", "lists"],
)
def test_other_tables_are_refused_with_the_orient_to_use(tmp_path, content):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(BlockzooError, match='orient="records"'):
        rows(tmp_path / "a.json")


@pytest.mark.parametrize(
    "row",
    [
        CALLS[0],
        {"prompt": CALLS[0]["messages"][:1], "completion": CALLS[0]["messages"][1:]},
        {"text": "a", "meta": {"0": "b"}},
    ],
)
def test_a_file_of_one_row_is_no_table(tmp_path, row):
    assert rows(tiny.write_rows(tmp_path / "a.jsonl", [row])) == [row]


def test_arrow_does_not_lend_a_row_the_fields_of_others(tmp_path):
    import datasets

    table, file = pa.Table.from_pylist(CALLS), tmp_path / "a.parquet"
    assert table.to_pylist() != CALLS
    pq.write_table(table, file)
    data_set = datasets.Dataset(table)
    frames = table.to_pandas(), table.to_pandas(types_mapper=pd.ArrowDtype), pd.DataFrame(CALLS)
    for data in (file, table, table.to_batches()[0], data_set, data_set.to_iterable_dataset(), *frames):
        assert rows(data) == CALLS


def test_maps_become_dicts_and_keep_their_nulls(tmp_path):
    kind = pa.list_(pa.struct({"arguments": pa.map_(pa.string(), pa.string())}))
    cells = [[{"arguments": {"city": "Oslo", "seat": None}}], [{"arguments": {}}], None]
    table = pa.table({"calls": pa.array(cells, kind)})
    pq.write_table(table, tmp_path / "a.parquet")
    expected = [{"calls": cell} for cell in cells]
    assert rows(tmp_path / "a.parquet") == rows(table) == expected
    assert rows(table.to_pandas())[0] == expected[0]


def test_nulls_that_were_written_on_purpose_stay():
    written = [{"messages": [call(seat=None)]}]
    assert rows(written) == rows(pd.DataFrame(written)) == written


def test_a_data_frame_works_as_data(llama):
    assert blockzoo.evaluate(llama, pd.DataFrame(tiny.CHATS)) == blockzoo.evaluate(llama, tiny.CHATS)


def test_a_column_that_stands_twice_is_refused():
    for table in (pd.DataFrame([["a", "b"]], columns=["text", "text"]), pa.table([["a"], ["b"]], ["text", "text"])):
        with pytest.raises(BlockzooError, match="'text' stands twice"):
            rows(table)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(*[st.text('a ,;\t|"\n#`-')] * 2), min_size=1), st.sampled_from(",;\t|"))
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, cells, delimiter):
    written = [{"prompt": f"Q{prompt}", "completion": completion} for prompt, completion in cells]
    path = tmp_path_factory.mktemp("csv") / "a.csv"
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, ["prompt", "completion"], delimiter=delimiter)
        writer.writeheader()
        writer.writerows(written)
    assert rows(path) == written
