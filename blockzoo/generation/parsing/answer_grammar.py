"""The grammar of a chat's answer: any reasoning, and then content or calls, all in the template's own form."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.generation.parsing.calls import CallFormat, Tools
from blockzoo.generation.parsing.formats import answer_format
from blockzoo.generation.parsing.parser import ExpectedAnswer
from blockzoo.generation.sampling.lark import ANY_TEXT, Lark, containing, quoted, starting_with

_BLANKS = r"/[ \n]{1,2}/?"


class AnswerRules(NamedTuple):
    calls: Literal["auto", "none", "required"]
    tools: Tools  # that may be called, with the schemas that their arguments must fit
    is_parallel: bool
    schema: Mapping[str, Any] | None  # of the content


def answer_grammar(tokenizer: Tokenizer, expected: ExpectedAnswer, rules: AnswerRules) -> str:
    lark = Lark(tokenizer)
    reasoning = expected.reasoning
    formats = expected.formats if expected.tools else ()
    # The parser would take such text for reasoning, and so a call in it for none.
    not_reasoning = [starting_with(reasoning.opening)]
    may_speak_first = rules.calls == "auto" and rules.schema is None and not reasoning.channel_marks
    blanks = "" if reasoning.channel_marks else _BLANKS

    endings = []
    if rules.calls != "required":
        heading = lark.literal(reasoning.channel_marks[0]) if reasoning.channel_marks else ""
        no_call = [text for form in formats for text in _call_texts(tokenizer, form, expected.tools, rules)]
        not_empty = [r"/\s*/"] * (rules.calls == "none")
        content = lark.text([*not_reasoning, *no_call, *not_empty]) if rules.schema is None else lark.json(rules.schema)
        endings.append(f"{heading} {content}")
    for form in formats if rules.calls != "none" else ():
        if may_speak_first and not form.is_bare:
            opening = lark.either(lark.until(opening, not_reasoning) for opening in form.openings)
        else:
            opening = f"{blanks} {lark.either(map(lark.literal, form.openings))}"
        endings.append(f"{opening} {form.grammar(lark, rules.tools, is_parallel=rules.is_parallel)}")
    ending = lark.either(endings)

    thought = f"{lark.until(reasoning.closing)} {blanks if rules.schema is not None else ''}"
    if expected.block == "open":
        return lark.source(f"{thought} {ending}")
    # A model that is kept from its call would go on to any think tag that starts alike, and call in there.
    is_detour = rules.calls == "none" and bool(formats) and _first_tokens(tokenizer, reasoning.opening)
    if expected.block == "possible" and answer_format(tokenizer).own_reasoning and not is_detour:
        return lark.source(f"({lark.literal(reasoning.opening)} {thought})? {ending}")
    return lark.source(ending)


def _call_texts(tokenizer: Tokenizer, form: CallFormat, tools: Tools, rules: AnswerRules) -> list[str]:
    """Expressions for the texts that content must not be, since they hold a call or cannot go on as anything else."""
    if form.is_bare and rules.calls == "auto":
        return list(map(starting_with, form.marks))
    if form.is_bare:
        names = " | ".join(map(quoted, tools))
        return [rf'/\s*(<\|python_tag\|>)?\s*\{{(?s:.*)"name"\s*:\s*"/ ({names}) "\"" {ANY_TEXT}']
    texts = [containing(opening) for opening in form.openings]
    if rules.calls == "none":
        # A tag of several tokens must be ruled out at its start. A model that is stopped at its end only misspells it.
        for opening in form.openings:
            if tokens := _first_tokens(tokenizer, opening):
                texts += [starting_with(tokens[0]), containing("".join(tokens))]
    return texts


def _first_tokens(tokenizer: Tokenizer, tag: str) -> list[str]:
    """The first two tokens of a tag that is spelled in several, or else none."""
    tokens = tokenizer.decode_each(tokenizer.encode(tag, add_special_tokens=False))
    is_spelled = len(tokens) > 1 and tag.startswith(("<", "[")) and tokens[0] not in tokenizer.added_tokens.values()
    return tokens[:2] if is_spelled else []
