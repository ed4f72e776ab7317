from contextlib import nullcontext
from dataclasses import replace
from json import dumps
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from blockzoo.cli import flags, terminal
from blockzoo.errors import BlockzooError
from blockzoo.files import output_path
from blockzoo.options.data import SourceOptions
from blockzoo.options.generation import GENERATION_GROUPS, SamplingOptions
from blockzoo.options.keywords import Keywords, flatten

if TYPE_CHECKING:
    from blockzoo.data.rows.formats import Chat
    from blockzoo.generation.results import Generation


def generate(
    *,
    model: flags.Model,
    prompt: Annotated[
        list[str] | None,
        Parameter(group=flags.MAIN, allow_leading_hyphen=True, help="A message to answer. May be repeated."),
    ] = None,
    data: Annotated[
        list[str] | None,
        Parameter(group=flags.MAIN, consume_multiple=True, help="Rows to answer, in any format that train reads."),
    ] = None,
    output: Annotated[
        str | None, Parameter(group=flags.MAIN, help="Write the answered rows here, as JSON Lines.")
    ] = None,
    inference: flags.InferenceFlags = flags.InferenceFlags(),
    json: flags.Json = False,
    sampling: flags.Sampling = SamplingOptions(),
    source: flags.Source = SourceOptions(),
) -> None:
    """Answer a prompt, or a file of prompts."""
    if bool(prompt) == bool(data):
        raise BlockzooError("Give either --prompt or --data.")
    keywords = Keywords(flatten(sampling, source, *inference), *GENERATION_GROUPS, SourceOptions)
    from blockzoo.data.prompts import answered_row
    from blockzoo.data.readers import read_rows
    from blockzoo.generation.generator import GenerationSetup
    from blockzoo.generation.parsing.formats import answer_format
    from blockzoo.generation.prompt_file import PromptFile, row_writer

    with (
        row_writer(output_path(output, "--output")) if output else nullcontext() as write,
        terminal.Bar("prompt") as bar,
    ):
        setup = GenerationSetup(model, keywords)
        if data:
            prompts = PromptFile(setup.requests, lambda: read_rows(data, source), source.column_names)
        else:
            prompts = PromptFile(setup.requests, lambda: [("--prompt", {"text": text}) for text in prompt or ()], {})
        unfinished = 0
        for done, (question, result) in enumerate(prompts.answers(setup.generator(setup.load_model())), 1):
            unfinished += not result.stopped
            if write:
                answer = answer_format(setup.metadata.tokenizer).for_template(result)
                write(answered_row(_with_variables(question.asked, setup.requests.variables), answer))
                bar.show(done, prompts.count)
            if json:
                terminal.emit(result.as_json())
            elif not write:
                message = result.message or {"content": result.text}
                if "reasoning_content" in message:
                    terminal.note(message["reasoning_content"] + "\n")
                if message["content"] is not None:
                    terminal.say(message["content"])
                conclude(result)
    if output:
        cut = f" {unfinished} of them reached --max-new-tokens, and are cut short." if unfinished else ""
        terminal.note(f"Wrote {prompts.count} answers to {output}.{cut}")


def _with_variables(question: "str | Chat", variables: dict[str, Any]) -> "str | Chat":
    """The row records --tools and --chat-template-kwargs, so that training renders the prompt that was answered."""
    return question if isinstance(question, str) else replace(question, variables=variables | question.variables)


def conclude(result: "Generation") -> None:
    """Print what follows an answer's content: each call as a line of JSON, and the answer's size."""
    for call in (result.message or {}).get("tool_calls", ()):
        terminal.say(dumps(call["function"], ensure_ascii=False))
    cut = "" if result.stopped else ", cut short at --max-new-tokens"
    passes = f"{result.forwards} passes after the prefill"
    terminal.note(f"({len(result.token_ids)} tokens in {passes}, {result.seconds:.2f} s{cut})")
