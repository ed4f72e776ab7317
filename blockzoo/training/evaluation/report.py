"""`eval --report`: one HTML page that shows where drafts are accepted, and how many of them pay."""

import json
import logging
import re
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BytesIO
from itertools import groupby
from os.path import lexists
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from blockzoo.errors import BlockzooError
from blockzoo.files import flush_to_disk, output_path
from blockzoo.generation.answer_scores import Judged
from blockzoo.generation.prompt_file import Question
from blockzoo.training.evaluation.acceptance import Token

log = logging.getLogger(__name__)

_MAX_ANSWERS = 100
_MAX_TOKENS = 1200  # of an answer, half from each end: reasoning comes first, and calls come last
_MAX_PROMPT = 500  # characters, from the end of its last message
# Control characters other than tab and newline, those that direct text or break lines, and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u206f\ud800-\udfff]")


class Passage(NamedTuple):
    """Tokens of one kind in a row, or else the count of those that are left out here."""

    kind: str
    runs: list[tuple[bool, str]]  # whether they were drafted, and their text
    left_out: int = 0


class Report:
    """Keeps an evenly spread sample of the answers, so neither it nor its page grows with the data."""

    def __init__(self, answers: int) -> None:
        self._chosen = set(np.linspace(1, answers, min(answers, _MAX_ANSWERS)).round().astype(int).tolist())
        self._seen = 0
        self._answers: list[dict[str, Any]] = []

    def add(self, judged: Judged, tokens: list[Token]) -> None:
        self._seen += 1
        if self._seen not in self._chosen:
            return
        role, prompt, earlier = _last_message(judged.question)
        self._answers.append(
            {
                "number": self._seen,
                "role": role,
                "prompt": prompt[-_MAX_PROMPT:],
                "earlier_messages": earlier,
                "earlier_characters": max(len(prompt) - _MAX_PROMPT, 0),
                "passages": _shortened(tokens),
                "tokens": len(tokens),
                "passes": judged.answer.passes,
                "stopped": judged.answer.stopped,
                "verdict": judged.verdict,
            }
        )

    def page(self, speeds: list[float], **facts: Any) -> str:
        """`speeds` are those expected with 1, 2, ... drafts. The template says which `facts` it takes."""
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, "."),
            autoescape=True,
            finalize=_visible,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.filters["percent"] = lambda share: "-" if share is None else f"{share:.0%}"
        environment.filters["number"] = "{:,}".format
        best = int(np.argmax([1, *speeds]))  # 0 stands for plain decoding
        plot = b64encode(_plot(speeds, best)).decode() if speeds else None
        template = environment.get_template("report.html.jinja")
        return template.render(answers=self._answers, speeds=speeds, best=best, plot=plot, **facts)


@contextmanager
def page_writer(given: object) -> Iterator[Callable[[str], None]]:
    """Yield a function that writes the page. Its partial file is made at once, so a bad path shows before the work."""
    path = output_path(given, "--report")
    if path.suffix.lower() not in (".html", ".htm"):
        raise BlockzooError(f"--report writes a web page, so its name must end in .html, and {path} does not.")
    partial = Path(f"{path}.partial")
    for taken in filter(lexists, (path, partial)):
        raise BlockzooError(f"{taken} exists already. Remove it, or choose another --report.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch(exist_ok=False)
    except OSError as error:
        raise BlockzooError(f"--report cannot be written at {path} ({error}). Give another path.") from None

    def write(page: str) -> None:
        partial.write_bytes(page.encode())
        flush_to_disk(partial)

    try:
        yield write
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    if lexists(path):
        log.warning("Something else has written %s meanwhile, so the report is in %s.", path, partial)
    else:
        partial.rename(path)
        log.info("Wrote the report to %s.", path)


def _visible(value: object) -> object:
    """Whatever the template prints, with each character that a browser would act on as its backslash escape."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], value) if isinstance(value, str) else value


def _last_message(question: Question) -> tuple[str, str, int]:
    """Its role, its text, and the count of the messages before it."""
    if isinstance(question.asked, str):
        return "prompt", question.asked, 0
    *earlier, last = question.asked.messages
    return last["role"], last["content"] or json.dumps(last.get("tool_calls", ""), default=str), len(earlier)


def _shortened(tokens: list[Token]) -> list[Passage]:
    if len(tokens) <= _MAX_TOKENS:
        return _passages(tokens)
    half = _MAX_TOKENS // 2
    return [*_passages(tokens[:half]), Passage("", [], len(tokens) - _MAX_TOKENS), *_passages(tokens[-half:])]


def _passages(tokens: list[Token]) -> list[Passage]:
    passages = []
    for kind, of_kind in groupby(tokens, lambda token: token.kind):
        runs = groupby(of_kind, lambda token: token.is_drafted)
        passages.append(Passage(kind, [(is_drafted, "".join(x.text for x in run)) for is_drafted, run in runs]))
    return passages


def _plot(speeds: list[float], best: int) -> bytes:
    """An SVG of the expected speed against the number of drafts, from none on."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    points = [1, *speeds]
    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="gray", linestyle=":", label="plain decoding")
    axes.plot(points, "o-", color="C0", label="estimate")
    axes.plot(best, points[best], "o", color="C1", markersize=11, label="best")
    axes.set(xlabel="drafts a pass (num_speculative_tokens)", ylabel="speed over plain decoding")
    axes.set_ylim(0, 1.15 * points[best])
    axes.xaxis.set_major_locator(MaxNLocator(nbins=16, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    axes.legend(frameon=False, loc="lower center", ncols=3)
    figure.savefig(picture := BytesIO(), format="svg")
    return picture.getvalue()
