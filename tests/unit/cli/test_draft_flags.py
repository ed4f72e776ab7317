import pytest


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("train", {"draft_slots": 3}, "Add --objective block_draft"),
        ("train", {"objective": "block_draft", "block_size": 4}, "--draft-slots"),
        ("train", {"objective": "block_draft", "router_bias_rate": 0.1}, "frozen"),
        ("train", {"objective": "block_draft", "from_scratch": True}, "trained base"),
        ("generate", {"schedule": "fused"}, "Add --draft"),
        ("eval", {"max_new_tokens": 4}, "Add --draft"),
    ],
)
def test_flags_that_make_no_sense_are_refused(llama, cli, chats, tmp_path, command, flags, message):
    result = cli(
        command, model=llama, data=chats, **flags, **({"output_dir": tmp_path / "x"} if command == "train" else {})
    )
    assert result.status == 2 and message in result.err
