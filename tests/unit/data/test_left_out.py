"""Every file and line of a source reaches the rows, is named or counted in a note, or is refused."""

import json
import logging

import pytest

from blockzoo import BlockzooError
from blockzoo.data.readers import read_rows
from blockzoo.options.data import SourceOptions

PAIRS = [{"prompt": "red", "completion": "rot"}, {"prompt": "blue", "completion": "blau"}]
RED, BLUE = map(json.dumps, PAIRS)
TABLE = "| Prompt | Completion |\n|:--|--:|\n| red | rot |\n| blue | blau |\n"


@pytest.fixture(autouse=True)
def _all_notes(caplog):
    caplog.set_level(logging.INFO, logger="blockzoo")


def rows(data, *, held_out=False, **options):
    return [row for _, row in read_rows(data, SourceOptions(**options), held_out=held_out)]


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    return path


def fill(folder, *names):
    for name in names:
        saved(folder / name, json.dumps({"text": name}))


def names_read(data, **options):
    return [row["text"] for row in rows(data, **options)]


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train.jsonl", "test.jsonl"),
        ("chats-train.jsonl", "chats-dev.jsonl"),
        ("train-00000-of-00001.json", "validation-00000-of-00001.json"),
        ("train/chats.jsonl", "test/chats.jsonl"),
        ("train_test_split/train.jsonl", "train_test_split/test.jsonl"),
    ],
)
def test_real_splits_are_kept_apart_and_named(tmp_path, caplog, train, test):
    fill(tmp_path, train, test)
    assert names_read(tmp_path) == [train]
    assert f"(other splits): {test}." in caplog.text and not warnings(caplog)
    assert names_read(tmp_path, held_out=True) == [test]
    assert f": {train}." in caplog.text


def test_a_topic_that_may_be_a_split_gets_a_warning_and_a_glob_reads_it(tmp_path, caplog):
    names = ["blood-test-results.jsonl", "cooking.jsonl", "web_dev.jsonl"]
    fill(tmp_path, *names)
    assert names_read(tmp_path) == ["cooking.jsonl"]
    (warning,) = warnings(caplog)
    assert "blood-test-results.jsonl, web_dev.jsonl" in warning
    assert names_read(f"{tmp_path}/*") == names


@pytest.mark.parametrize(("first", "level"), [("train.jsonl", logging.WARNING), ("chats.jsonl", logging.INFO)])
def test_files_that_are_read_as_train_without_saying_so_are_named(tmp_path, caplog, first, level):
    fill(tmp_path, first, "test2.jsonl")
    assert set(names_read(tmp_path)) == {first, "test2.jsonl"}
    (note,) = caplog.records
    assert note.levelno == level and note.getMessage().endswith("test2.jsonl.")


def test_every_file_of_a_folder_is_read_or_named(tmp_path, caplog):
    folder = tmp_path / "data"
    expected = [".a.jsonl", "README.md", "dataset_info.json", "out/state/run.json", ".git/b.json"]
    doubtful = ["notice.jsonl", "sub/sheet.xlsx", *(f"{number}.arrow" for number in range(20))]
    fill(folder, "a.jsonl", *expected, *doubtful)
    fill(tmp_path, "elsewhere/b.jsonl")
    (folder / "b.jsonl").symlink_to(tmp_path / "elsewhere/b.jsonl")
    (folder / "linked").symlink_to(tmp_path / "elsewhere")
    (folder / "gone.jsonl").symlink_to(tmp_path / "nowhere")

    assert names_read(folder) == ["a.jsonl", "elsewhere/b.jsonl"]
    named = {logging.INFO: set(), logging.WARNING: set()}
    for record in caplog.records:
        named[record.levelno].update(record.getMessage().partition("): ")[2].removesuffix(".").split(", "))
    assert named[logging.INFO] == {name.partition("/")[0] for name in expected} | {"a.jsonl", "b.jsonl"}
    assert named[logging.WARNING] == {*doubtful, "linked", "gone.jsonl"}


def test_a_glob_names_the_folders_that_it_does_not_enter(tmp_path, caplog):
    fill(tmp_path, "a.jsonl", "more/b.jsonl")
    assert names_read(f"{tmp_path}/**") == ["a.jsonl", "more/b.jsonl"]
    assert not caplog.messages
    assert names_read(f"{tmp_path}/*") == ["a.jsonl"]
    assert warnings(caplog)[0].endswith("/more.")


def test_the_other_splits_of_a_data_set_are_named(tmp_path, caplog, monkeypatch):
    import datasets

    table = datasets.Dataset.from_list(PAIRS)
    splits = datasets.DatasetDict({"train": table, "train_extra": table.select([0]), "test": table.select([1])})
    splits.save_to_disk(tmp_path)
    fill(tmp_path, "added.jsonl")
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: splits)
    assert rows(tmp_path) == rows("someone/colours") == PAIRS
    assert caplog.text.count("(other splits): train_extra, test.") == 2
    assert warnings(caplog)[0].endswith(": added.jsonl.")


@pytest.mark.parametrize(
    ("name", "content", "note"),
    [
        ("a.jsonl", f"{RED}\n#{RED}\n{BLUE} // end", "2 lines skipped as a comment or a code fence (first: line 2,"),
        ("a.json", f"```json\n[{RED},\n{BLUE}]\n```\n", "2 lines skipped as a comment or a code fence (first: line 1,"),
        ("a.txt", json.dumps({"data": PAIRS, "version": 1}), "1 key skipped for standing beside"),
        ("a.json", json.dumps({"persona": "Be brief", "data": PAIRS}), "1 key skipped for standing beside"),
        ("a.csv", "Colours\n\ngreen,grün\nprompt,completion\nred,rot\nblue,blau", "2 lines skipped for standing above"),
        (
            "a.csv",
            "prompt,completion\nred,rot\nPrompt,Completion\nblue,blau",
            "1 line skipped for repeating the header",
        ),
        ("a.csv", "prompt,completion\nred,rot\nblue,blau\n```", "1 code fence skipped (first: line 4,"),
        ("a.tsv", "prompt\t\tcompletion\nred\tx\trot\nblue\t\tblau", "1 cell skipped for having no column name"),
    ],
    ids=lambda value: value[:24],
)
def test_skipped_lines_are_counted(tmp_path, caplog, name, content, note):
    assert rows(saved(tmp_path / name, content)) == PAIRS
    (warning,) = warnings(caplog)
    assert note in warning


def test_lines_are_counted_when_the_reading_stops_early(tmp_path, caplog):
    stream = read_rows(saved(tmp_path / "a.jsonl", f"# note\n{RED}\n{BLUE}"), SourceOptions())
    next(stream)
    stream.close()
    assert "1 line skipped" in caplog.text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.md", TABLE),
        ("a.md", f"# Colours\n\n{TABLE}\n## The end\n"),
        ("a.txt", TABLE.replace(" ", "")),
        ("a.csv", TABLE),
        ("a.csv", "prompt | completion\n--- | ---\nred | rot"),
        ("a.md", "**prompt** | **completion**\n--- | ---\nred | rot\nblue | blau"),
    ],
)
def test_markdown_tables_are_refused(tmp_path, name, content):
    with pytest.raises(BlockzooError, match=r"a Markdown table.*Save the table as CSV"):
        rows(saved(tmp_path / name, content))


@pytest.mark.parametrize("frame", ["```json\n{}\n```\n", "// colours\n{}", "# Colours\n```\n[\n{}]\n```\nA row."])
def test_json_rows_below_a_heading_or_a_fence_in_a_text_file_are_refused(tmp_path, frame):
    with pytest.raises(BlockzooError, match=r"JSON rows.*as a \.jsonl file"):
        rows(saved(tmp_path / "a.md", frame.format(RED)))


@pytest.mark.parametrize(
    "content", [f"Colours are easy.\n\n{TABLE}", f"Like so:\n{RED}\n{BLUE}"], ids=["table", "JSON"]
)
def test_prose_with_rows_stays_one_document(tmp_path, caplog, content):
    (document,) = rows(saved(tmp_path / "a.md", content))
    assert "".join(document.pieces) == content
    assert "one document" in warnings(caplog)[0]


@pytest.mark.parametrize("delimiter", ["\t", ",", ";"])
@pytest.mark.parametrize("body", ['a,"b\nc,d\ne,5"\n', '"a,b\nc,d\n5",f\n', 'a,"b\nc,5"\n'])
def test_rows_between_stray_quotes_get_a_warning(tmp_path, caplog, delimiter, body):
    file = saved(tmp_path / "a.csv", f"prompt,completion\nred,rot\n{body}".replace(",", delimiter))
    assert len(rows(file)) == 2
    (warning,) = warnings(caplog)
    assert "quoted cell look like rows" in warning
    assert "line 3" in warning


def test_quoted_prose_gets_no_warning(tmp_path, caplog):
    answer = "First, boil water.\nAdd the rice.\nWait.\nServe it, hot."
    assert rows(saved(tmp_path / "a.csv", f'prompt,completion\nRice?,"{answer}"\n'))[0]["completion"] == answer
    assert not caplog.messages


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'prompt,completion\na,"b\n5",d\n', "line 2: the row has 3 cells.*stray quote"),
        ("a.tsv", 'prompt\tcompletion\na\t"b\n5"\td\n', "line 2: the row has 3 cells.*stray quote"),
        ("a.json", json.dumps({"train": PAIRS, "test": PAIRS}), "the keys train, test each hold rows"),
    ],
    ids=lambda value: value[:24],
)
def test_ambiguous_files_are_refused(tmp_path, name, content, message):
    with pytest.raises(BlockzooError, match=message):
        rows(saved(tmp_path / name, content))


@pytest.mark.parametrize(("content", "count"), [("Why?\nHow?\n", 1), ("Why?\n\n", 0)])
def test_a_text_file_of_several_lines_is_one_prompt_with_a_warning(llama, cli, tmp_path, content, count):
    result = cli("generate", "--json", model=llama, data=saved(tmp_path / "a.txt", content), max_new_tokens=1)
    assert len(result.out.splitlines()) == 1
    assert " ".join(result.err.split()).count("one prompt") == count
