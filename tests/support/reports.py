"""What the tests of `eval --report` share: a model whose drafts are known, and pages of made-up answers."""

from types import SimpleNamespace

import jax
import numpy as np
import tiny

from blockzoo.data.rows.formats import Chat
from blockzoo.generation.answer_scores import Judged, Verdict
from blockzoo.generation.prompt_file import Question
from blockzoo.training.evaluation.acceptance import DraftCounts, Token
from blockzoo.training.evaluation.report import Report

MARKUP = '</dd></title><script>document.title="ran"</script><img src=x onerror=alert(1)><!--&amp;{{ 7 * 7 }}'
HOSTILE = f"\n{MARKUP}\0\r\x1b[2J\x85\u202eabc\u2067\u200f\u2028\ud800 tea"
SHOWN = f"\n{MARKUP}" + r"\x00\r\x1b[2J\x85\u202eabc\u2067\u200f\u2028\ud800 tea"


def always_right(llama, folder):
    """The flags of a base that only ever writes "<", and of a head of three slots that drafts it."""
    tensors = {
        name: np.zeros_like(x) if "proj" in name else np.ones_like(x) for name, x in tiny.read_tensors(llama).items()
    }
    tensors["lm_head.weight"][tiny.byte_tokenizer().token_to_id("<")] *= 2
    model = tiny.with_head(base := tiny.edited(llama, folder / "base", tensors))
    model.model.embed_tokens.masks[...] = jax.numpy.ones_like(model.model.embed_tokens.masks[...])
    return {"model": base, "draft": tiny.saved_head(model, folder / "head")}


def page_of(texts, *, prompt="Tea?", name="tea", answers=1, speeds=(1.2, 1.5, 1.4), schedule="separate"):
    """A page whose answers all have tokens of these texts. Every other token is a draft, from the first on."""
    tokens = [Token(text, "content", index, index % 2 == 0) for index, text in enumerate(texts)]
    question = Question("", Chat([{"role": "user", "content": prompt}]), None, None)
    report = Report(answers)
    for _ in range(answers):
        report.add(Judged(question, SimpleNamespace(passes=1, stopped=True), Verdict()), tokens)
    (counts := DraftCounts()).add(tokens)
    result = SimpleNamespace(
        **dict.fromkeys(["exact_match", "tool_call_accuracy"]),
        tokens_per_pass=2,
        new_tokens=answers * len(tokens),
        answers=answers,
        schedule=schedule,
        acceptance=[0.5] * len(speeds) + [None],
    )
    offered = [8] * len(speeds) + [0]
    return report.page(list(speeds), model=name, head=name, device="cpu", result=result, offered=offered, counts=counts)
