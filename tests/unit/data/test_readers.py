"""Data as people have it gives the same tokens as clean data, or a message with the place and the cause."""

import gzip
import itertools
import json
import logging

import pytest
import tiny

import blockzoo
from blockzoo import BlockzooError
from blockzoo.data.readers import text
from blockzoo.data.rows.limits import MAX_ROW
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import TRAINING_GROUPS
from blockzoo.training.preview import Preview

PAIRS = [{"prompt": 'Say "é",\nplease; ', "completion": " é"}, {"prompt": "007", "completion": "NA"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in PAIRS)
CSV = 'prompt,completion\n"Say ""é"",\nplease; ", é\n007,NA\n'


@pytest.fixture(scope="module")
def read(llama):
    def records(data, **options):
        return list(Preview(llama, data, Keywords(options, *TRAINING_GROUPS)).records())

    return records


def saved(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


def test_strings_are_joined_and_end_with_eos(read):
    ids = tiny.byte_tokenizer().encode("abcde").ids
    assert read([{"prompt": "abc", "completion": "de"}, {"text": "abcde"}, {"text": "abcde<end>"}]) == [
        {"token_ids": [*ids, tiny.END], "completion_mask": [False] * 3 + [True] * 3},
        *[{"token_ids": [*ids, tiny.END], "completion_mask": [True] * 6}] * 2,
    ]


def test_chats_end_with_their_last_answer(read):
    row = tiny.chat("Hi", "Hello!", "?", "Bye", "unanswered")
    ids, spans = tiny.encoded_chat(row)
    mask = [any(start <= at < end for start, end in spans) for at in range(len(ids))]
    assert read([row]) == [{"token_ids": ids, "completion_mask": mask}]
    assert read([row], scope="all") == [{"token_ids": ids, "completion_mask": [True] * len(ids)}]
    last_only = [{"token_ids": ids, "completion_mask": [at >= spans[1][0] for at in range(len(ids))]}]
    messages = row["messages"]
    assert read([{"prompt": messages[:3], "completion": messages[3:4]}]) == last_only
    assert read([{"messages": [messages[0], messages[1] | {"weight": 0}, *messages[2:]]}]) == last_only


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "Add", "input": "1 2", "output": "3", "text": "### Add 1 2 ### 3"},
        {"Instruction": "Add\n\n1 2", "Input": None, " output": 3},
        {"conversations": [{"from": "human", "value": "Add\n\n1 2"}, {"from": "gpt", "value": "3"}], "id": 1},
        {
            "MESSAGES": [
                {"Role": " User", "content": "Add\n\n1 2"},
                {"role": "ASSISTANT", "content": "3", "tool_calls": None},
            ]
        },
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "Add\n\n1 2"}]},
                {"role": "assistant", "content": "3"},
            ]
        },
        {"messages": json.dumps(tiny.chat("Add\n\n1 2", "3")["messages"]), "prompt": "Add", "text": None},
        {"messages": repr(tiny.chat("Add\n\n1 2", "3")["messages"])},
    ],
)
def test_other_spellings_of_a_chat(read, row):
    assert read([row]) == read([tiny.chat("Add\n\n1 2", "3")])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES),
        ("lines.json", LINES),
        ("lines.txt", LINES),
        ("A.JSONL", "\ufeff" + LINES.replace("\n", "\r\n\r\n  ")),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
        ("a.json", json.dumps(PAIRS, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": PAIRS})),
        ("a.jsonl", "```json\n// exported today\n" + LINES + "```"),
        ("a.csv", CSV),
        ("a.txt", CSV),
        ("a.txt", json.dumps(PAIRS, indent=1)),
        ("a.csv", "Conversations\n" + CSV),
        ("a.csv", "```csv\n" + CSV + "```\n"),
        ("a.csv", ("\ufeff" + CSV.replace("\n", "\r\n")).encode("utf-16-le")),
        ("a.csv", "My data, 2024\n\n" + CSV.replace("prompt,completion", " Prompt ,COMPLETION,,") + ",\n\n"),
        ("a.csv", 'sep=;\nid;prompt;completion\n1;"Say ""é"",\nplease; "; é\nid;prompt;completion\n2;007;NA'),
        ("a.csv", 'prompt, completion\n"Say ""é"",\nplease; ", " é"\n007, NA\n'),
        ("a.tsv", 'prompt\tcompletion\n"Say ""é"",\nplease; "\t é\n007\tNA\n'),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_files_as_really_saved(read, tmp_path, name, content):
    assert read(saved(tmp_path, name, content)) == read(PAIRS)


def test_columns_and_encodings_can_be_named(read, tmp_path):
    file = saved(tmp_path, "a.csv", CSV.replace("prompt,completion", "My Question,text").encode("cp1252"))
    assert read(file, columns="prompt=my question,completion=text", encoding="cp1252") == read(PAIRS)
    assert read(saved(tmp_path, "a.jsonl", LINES.encode("utf-16-le")), encoding="utf-16-le") == read(PAIRS)
    with pytest.raises(BlockzooError, match=r"no byte order mark.*utf-16-le"):
        read(tmp_path / "a.jsonl", encoding="UTF16")
    rows = [{"q": row["prompt"], "a": row["completion"]} for row in PAIRS]
    assert read(iter(rows), columns={"prompt": "q", "completion": "a"}) == read(PAIRS)


def test_folders_globs_and_splits(read, tmp_path):
    for name, row in (("train-0.jsonl", PAIRS[0]), ("train/1.jsonl", PAIRS[1]), ("test.jsonl", {"text": "held out"})):
        saved(tmp_path, name, json.dumps(row))
    saved(tmp_path, "README.md", "Not data")
    files = [tmp_path / "train/1.jsonl", tmp_path / "train-0.jsonl"]
    saved(tmp_path, "run/config.json", "{}")
    saved(tmp_path, "run/state/run.json", "{}")
    assert read(f"{tmp_path}/*.jsonl", split="train") == read(PAIRS[:1])
    assert read(tmp_path) == read(files) == read(PAIRS[::-1])
    assert read(tmp_path, split="test") == read(f"{tmp_path}/te*.jsonl") == read([{"text": "held out"}])


def test_parquet_and_hugging_face_data_sets(read, llama, tmp_path, monkeypatch):
    import datasets

    rows = [*tiny.CHATS, {"messages": [message | {"name": "x"} for message in tiny.CHATS[0]["messages"]]}]
    table = datasets.Dataset.from_list(rows)
    table.to_parquet(tmp_path / "repo/train.parquet")
    datasets.DatasetDict({"train": table, "test": table.select([0])}).save_to_disk(tmp_path / "saved")
    expected = read(rows)
    assert read(tmp_path / "repo/train.parquet") == read(tmp_path / "saved") == read(table) == expected
    assert read(tmp_path / "saved", split="test") == expected[:1]
    assert blockzoo.evaluate(llama, tmp_path / "saved") == blockzoo.evaluate(llama, rows[:1])
    with pytest.raises(BlockzooError, match=r"no split 'dev'.*train, test"):
        read(tmp_path / "saved", split="dev")

    load = datasets.load_dataset  # a local repository stands in for the Hub
    monkeypatch.setattr(
        datasets, "load_dataset", lambda _, *a, **k: load(str(tmp_path / "repo"), *a, cache_dir=tmp_path / "c", **k)
    )
    assert read("someone/chats") == read("someone/chats", split="train", streaming=True) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '\n{"text": "a"\n{"text": "b"}\n', "line 4: the row is not valid JSON"),
        ("a.jsonl", LINES + '{"text": "a', "line 3: the row is not valid JSON"),
        ("a.jsonl", LINES + '{"text": "a", "text": "b"}', "line 3: the key 'text' stands twice"),
        ("a.jsonl", LINES + '{"question": "a"}', "line 3: .*--columns"),
        ("a.jsonl", '{"prompt": "a", "response": "b"}', "line 1: .*--columns"),
        ("a.jsonl", '{"text": ["a"]}', "line 1: .*keys text seem to hold a table"),
        ("a.jsonl", LINES + '{"text": ["a"]}', "line 3: 'text' is a list"),
        ("a.jsonl", LINES.encode("utf-16-be"), "UTF-16 without a byte order mark.*--encoding"),
        ("a.txt", "Hi".encode("utf-16-le"), "UTF-16 without a byte order mark"),
        ("a.jsonl", '{"text": "\\ud800"}', "line 1: .*not a whole Unicode character"),
        ("a.json", '{"instruction": null, "output": "b"}', "line 1: 'instruction' is missing"),
        ("a.jsonl", "7\n", "line 1: A row must be an object"),
        ("a.jsonl", json.dumps(tiny.CHATS[0] | {"text": "other"}), "line 1: .*both 'messages' and 'text'"),
        ("a.jsonl", '{"messages": [{"role": "narrator", "content": "a"}]}', "line 1: .*'narrator'"),
        ("a.jsonl", '{"prompt": "a", "chosen": "b", "rejected": "c"}', "preference pairs"),
        ("a.jsonl", '{"prompt": "a", "completion": "b", "label": false}', "preference"),
        ("a.jsonl", '{"text": "a", "images": ["b.png"]}', "images"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}', "audio"),
        ("a.jsonl", '{"text": "a", "x": ' + "[" * 100 + "]" * 100 + "}", "line 1: .*limit of 64"),
        ("a.jsonl", '{"x": ' + "[" * 10**5, "line 1: .*limit of 64"),
        ("a.jsonl", '{"text": "' + "a" * MAX_ROW + '"}', "line 1: .*larger than the limit"),
        ("a.jsonl", LINES.encode() + b'{"text": "caf\xe9"}', "line 3: the text is not UTF-8.*--encoding"),
        ("a.jsonl", "", "no rows"),
        ("a.jsonl", '{"prompt": "a", "completion": ""}', "nothing to score"),
        ("a.json", json.dumps(PAIRS, indent=1)[:-1], "never closes"),
        ("a.jsonl.gz", gzip.compress(LINES.encode() * 99)[:-20], "cannot be read"),
        ("a.csv", CSV + "a,b,c\n", "line 5: the row has 3 cells"),
        ("a.csv", CSV + '"a,b\nc,d\n', "line 5: the quoting is broken"),
        ("a.csv", "q,a\n1,2\n", "line 1: no header.*--columns"),
        ("a.csv", "q,a,type\n1,2,text\n3,4,text\n", "line 1: no header"),
        ("a.jsonl", '{"prompt": "Q", "text": "A"}', "both 'text' and 'prompt'"),
        ("a.jsonl", '{"system": "S", "prompt": "a", "completion": "b"}', "'system' would be lost"),
        ("a.csv", "text,Text\n1,2\n", "line 1: the header has text twice"),
        ("a.parquet", "PAR1", "not a whole Parquet file"),
        ("a.xlsx", b"PK\x03\x04\0\0\0\0", "binary"),
        ("a.rst", "Hello", "unknown"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_broken_data_is_refused_with_its_place(read, tmp_path, name, content, message):
    with pytest.raises(BlockzooError, match=message):
        read(saved(tmp_path, name, content))


def test_rows_that_span_the_read_buffer(read, tmp_path):
    rows = [{"prompt": "é\\" * (number % 7), "completion": "b", "x": [1.5, None, "p" * 997]} for number in range(200)]
    for content in (json.dumps(rows), json.dumps(rows, indent=1), "\n".join(map(json.dumps, rows))):
        assert read(saved(tmp_path, "a.json", content)) == read(rows)


def test_long_text_is_cut_at_block_edges_and_loses_nothing(read, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "_PIECE", 50)
    content = "Some words, and\n\na new paragraph é. " * 20
    file = saved(tmp_path, "a.txt", content.replace("\n", "\r\n"))
    chunks = [row["token_ids"] for row in read(file, objective="block_diffusion", max_length=99, row_length=70)]
    assert {len(chunk) for chunk in chunks[:-1]} == {32}
    assert list(itertools.chain(*chunks)) == [*tiny.byte_tokenizer().encode(content).ids, tiny.END]


def test_rows_that_are_not_used_whole_are_counted(read, caplog):
    rows = [
        tiny.chat("a", "b"),
        tiny.chat("a"),
        tiny.chat("a" * 50, "b"),
        tiny.chat("a", "b", "c", "d" * 50),
        {"text": " "},
    ]
    with caplog.at_level(logging.WARNING):
        assert read(rows, max_length=30) == read(rows[:1]) * 2
    assert caplog.messages == [
        "2 of 5 rows skipped for having no answer or text to score (first: row 2).",
        "1 of 5 rows skipped as too long for --max-length 30 (first: row 3).",
        "1 of 5 rows cut after an earlier answer to fit --max-length 30 (first: row 4).",
    ]


def test_an_answer_that_ends_with_no_stop_token_is_reported(llama, tmp_path, chats, cli):
    folder = tiny.edited(llama, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("<end>", "<pad>"))
    assert "'<pad>', which is no stop token" in cli("data", model=folder, data=chats).err


def test_a_tsv_without_quoting_keeps_its_quotation_marks(read, tmp_path):
    file = saved(tmp_path, "a.tsv", 'prompt\tcompletion\n"a"\t"Hi," she said\n')
    assert read(file) == read([{"prompt": '"a"', "completion": '"Hi," she said'}])


def test_a_system_key_opens_any_chat(read):
    question, answer = tiny.chat("a", "b")["messages"]
    rows = [{"prompt": [question], "completion": [answer]}, tiny.chat("a", "b"), {"instruction": "a", "output": "b"}]
    expected = read([{"messages": [{"role": "system", "content": "S"}, question, answer]}])
    assert read([row | {"system": "S"} for row in rows]) == expected * 3
