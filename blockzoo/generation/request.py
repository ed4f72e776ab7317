"""From a prompt to a request for a decoder."""

from typing import NamedTuple


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int
    number: int  # its place among all prompts, which fixes its random numbers whatever the batch
