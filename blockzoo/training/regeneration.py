"""--regenerate: the base answers the data's prompts, into a file of the run's folder. A rerun continues that file."""

import hashlib
import json
import logging
from collections.abc import Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import jax

from blockzoo.data.prompts import Dialogue, dialogue_of
from blockzoo.data.readers import Data, names_of, read_rows
from blockzoo.data.rows.formats import Chat, Record, recognise
from blockzoo.data.rows.messages import Message
from blockzoo.errors import BlockzooError, located
from blockzoo.files import atomic_write, check_format_version, flush_to_disk, parse_json_object
from blockzoo.generation.generator import GenerationSetup, Generator
from blockzoo.generation.parsing.formats import answer_format
from blockzoo.generation.request import Request
from blockzoo.objectives.training_data import is_stream, max_length
from blockzoo.options.data import BatchOptions, DataOptions, SourceOptions
from blockzoo.options.generation import DEFAULT_NEW_TOKENS, GENERATION_GROUPS
from blockzoo.options.keywords import Keywords, flatten
from blockzoo.options.model import HubOptions, MeshOptions, TemplateOptions, WeightOptions
from blockzoo.options.training import PostTrainingOptions, RunOptions
from blockzoo.training.config import Task
from blockzoo.training.evaluation.held_out import Progress
from blockzoo.training.run.folder import RunFolder

log = logging.getLogger(__name__)

FORMAT = 1
_BATCH_SIZE = 32
_ROWS_AT_ONCE = 4 * _BATCH_SIZE  # so that later turns, which fewer rows have, still fill batches
_CLOSING_TOKENS = 4  # room for what the chat template puts after an answer


class Regeneration:
    def __init__(
        self, task: Task, folder: RunFolder, model_digest: str, progress: Progress, *, data_may_change: bool
    ) -> None:
        self._task = task
        self._folder = folder
        self._progress = progress
        self._data_may_change = data_may_change
        metadata, _, options = task
        self._new_tokens = options[RunOptions].max_new_tokens or DEFAULT_NEW_TOKENS
        longest = min(max_length(metadata, options[DataOptions]), metadata.config.longest_input)
        longest = min(longest, options[BatchOptions].row_length or longest)
        self._room = longest - _CLOSING_TOKENS
        self._cut = 0
        self._ended_early = 0
        temperature = options[PostTrainingOptions].temperature
        self._settings = [model_digest, self._new_tokens, longest, *([temperature] if temperature else [])]
        if options[TemplateOptions].chat_template:
            self._settings.append(dict(metadata.files)["chat_template.jinja"].decode())
        if task.quantize:
            self._settings.append(task.quantize)
        decoding = {"batch_size": _BATCH_SIZE, "schedule": "plain", "generation_config": False}
        decoding["raw"] = bool(options[PostTrainingOptions].raw)
        decoding |= {"temperature": temperature, "seed": options[BatchOptions].seed}
        opening = flatten(options[HubOptions], options[TemplateOptions], options[WeightOptions], options[MeshOptions])
        keywords = Keywords(opening | decoding, *GENERATION_GROUPS)
        self._setup = GenerationSetup(metadata.source, keywords)

    def __call__(self, data: Data, source: SourceOptions) -> Path:
        """The file of answered rows. All prompts are checked before the first is answered."""
        if is_stream(data, source):
            raise BlockzooError("--regenerate reads the data twice, so it takes no stream. Give files, or a list.")
        if jax.process_count() > 1:
            raise BlockzooError(
                "--regenerate runs in one process. Write the answers with `blockzoo generate --data --output` first, "
                "and train on those without the flag."
            )
        if {Path(name).resolve() for name in names_of(data)} & {
            self._folder.answers.resolve(),
            self._folder.path.resolve(),
        }:
            raise BlockzooError(
                f"--regenerate would write over its own data, {self._folder.answers}. "
                f"Give the prompts as --data, {self._folder.elsewhere}"
            )
        count, digest = self._check(data, source)
        done = self._rows_done(digest)
        file = self._folder.answers
        if done < count:
            log.info("The base is writing its own answers: %s of %s rows are done.", f"{done:,}", f"{count:,}")
        waiting = islice(self._dialogues(data, source), done, None)
        while dialogues := list(islice(waiting, _ROWS_AT_ONCE)):
            self._progress(done, count)
            rows = self._answered(dialogues, first=done)
            with file.open("a", encoding="utf-8") as stream:
                stream.writelines(json.dumps(row, default=str) + "\n" for row in rows)
            flush_to_disk(file)
            done += len(rows)
            self._progress(done, count)
        if self._cut:
            log.warning(
                "%s answers were cut at --max-new-tokens or --max-length, so the head will not see how they end. "
                "A base that reasons first needs higher limits.",
                f"{self._cut:,}",
            )
        if self._ended_early:
            log.warning(
                "%s chats end early, at an answer that calls other tools than the data's, so that no result fits it. "
                "If that is most of them, fine-tune the base on the data first.",
                f"{self._ended_early:,}",
            )
        vars(self).pop("_generator", None)  # training loads its own copy of the weights
        return file

    def _dialogues(self, data: Data, source: SourceOptions) -> Iterator[tuple[str, Dialogue]]:
        for place, row in read_rows(data, source):
            with located(place):
                record = recognise(row, source.column_names, needs_answer=False)
            yield place, self._dialogue(record)

    def _dialogue(self, record: Record) -> Dialogue:
        row = yield from dialogue_of(record, raw=self._setup.requests.raw)
        self._ended_early += isinstance(record, Chat) and len(row["messages"]) < len(record.messages)
        return row

    def _check(self, data: Data, source: SourceOptions) -> tuple[int, str]:
        """The count of rows, and a hash of all that the answers depend on."""
        digest = hashlib.sha256(json.dumps(self._settings).encode())
        count = 0
        for place, dialogue in self._dialogues(data, source):
            with located(place):
                while not isinstance(step := _advance(dialogue, None), dict):
                    self._request(step, count)
            digest.update(json.dumps(step, default=str).encode())
            count += 1
        if not count:
            raise BlockzooError("The data holds no prompt. Give a file with at least one row.")
        return count, digest.hexdigest()

    def _rows_done(self, digest: str) -> int:
        """How many rows the file holds already. A row that was cut off is removed."""
        file, record_file = self._folder.answers, self._folder.answers_record
        if record_file.exists() and file.exists():
            record = parse_json_object(record_file.read_bytes(), str(record_file))
            check_format_version(record, FORMAT, str(record_file))
            if record.get("digest") == digest:
                with file.open("r+b") as stream:
                    lengths = [len(line) for line in stream if line.endswith(b"\n")]
                    stream.truncate(sum(lengths))
                return len(lengths)
            if not self._data_may_change:
                raise BlockzooError(
                    f"{file} answers other data, or is of another model or length. "
                    f"Add --accept-changed-data to write it anew, {self._folder.elsewhere}"
                )
        if file.exists():
            log.info("Moved the earlier answers to %s.", file.replace(file.with_name(f"{file.name}.old")))
        with atomic_write(record_file, partial=self._folder.state / "writing") as stream:
            stream.write(json.dumps({"format": FORMAT, "digest": digest}).encode())
        return 0

    def _answered(self, dialogues: list[tuple[str, Dialogue]], first: int) -> list[dict[str, Any]]:
        """The rows from number `first` on, answered. Each round takes the next turn of every row that has one."""
        rows: dict[int, dict[str, Any]] = {}
        answers: dict[int, Message | None] = dict.fromkeys(range(len(dialogues)))
        while answers:
            requests = {}
            for index, answer in list(answers.items()):
                place, dialogue = dialogues[index]
                with located(place):
                    if isinstance(step := _advance(dialogue, answer), dict):
                        rows[index] = step
                        del answers[index]
                    elif request := self._request(step, first + index):
                        requests[index] = request
            answers = dict.fromkeys(answers)
            if requests:
                results = list(self._generator.answer(requests.values()))
                self._cut += sum(not result.stopped for result in results)
                form = answer_format(self._setup.metadata.tokenizer)
                answers |= zip(requests, map(form.for_template, results), strict=True)
        return [rows[index] for index in sorted(rows)]

    def _request(self, question: str | Chat, row: int) -> Request | None:
        """The request for one turn, or None if no answer would fit. The row is later reported as too long."""
        requests = self._setup.requests
        prompt = requests.encode(question)
        if not 0 < len(prompt.ids) < self._room:
            return None
        number = row * self._room + len(prompt.ids)  # each turn of each row draws its own random numbers
        return requests.build(prompt, number)._replace(new_tokens=min(self._new_tokens, self._room - len(prompt.ids)))

    @cached_property
    def _generator(self) -> Generator:
        return self._setup.generator(self._setup.load_model())


def _advance(dialogue: Dialogue, answer: Message | None) -> str | Chat | dict[str, Any]:
    """The next question, or else the finished row."""
    try:
        return dialogue.send(answer)
    except StopIteration as end:
        return end.value
