"""A reward with partial credit, for rows of chats. In the checkout, it is `--reward examples.rewards:overlap`."""

from difflib import SequenceMatcher


def overlap(completions: list[list[dict]], messages: list[list[dict]], **_: object) -> list[float]:
    """From 0 to 1: how many words an answer shares with the chat's own, in order."""
    return [
        SequenceMatcher(a=answer["content"].split(), b=chat[-1]["content"].split()).ratio()
        for (answer,), chat in zip(completions, messages, strict=True)
    ]
