"""An objective, a drafter and a family that are written here, and need no change anywhere else."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import released
import tiny
from released import CHATS, FIXTURES, PROMPTS

import blockzoo
from blockzoo.data.batches.batch import weights_of
from blockzoo.data.batches.row_builder import RowBuilder
from blockzoo.generation.decoders.policy import NamedSchedule
from blockzoo.generation.decoders.speculative import SpeculativeDecoder
from blockzoo.generation.drafters.base import Drafter
from blockzoo.generation.engine.engine import Engine, EngineSettings
from blockzoo.generation.engine.runner import Runner
from blockzoo.generation.generator import GenerationSetup, Generator
from blockzoo.layers.cache.pages import Pages
from blockzoo.layers.stack import LayerStack
from blockzoo.models.config import DecoderConfig
from blockzoo.objectives.base import Objective
from blockzoo.objectives.registry import OBJECTIVES
from blockzoo.options.generation import GENERATION_GROUPS
from blockzoo.options.keywords import Keywords

BASE = FIXTURES / "base"


class LastTokenRows(RowBuilder):
    def scored_count(self, example):
        return 1

    def lay_out(self, example, rng):
        return self.one_stream(example, np.arange(len(example.token_ids)) == len(example.token_ids) - 1)


@dataclass(frozen=True, kw_only=True)
class TunedNorm(Objective):
    """Trains the final norm alone, on twice the loss of each example's last token."""

    name = "tuned_norm"

    scale: float = 2.0

    def defaults(self, metadata, options):
        return {"learning_rate": 0.125, "batch_size": 2}

    def row_builder(self, metadata, scope):
        return LastTokenRows(scope=scope)

    def trained_variables(self, options):
        return lambda path, _: path == ("model", "norm", "weight")

    def loss(self, model, batch):
        plain = super().loss(model, batch)
        position = jnp.sum(weights_of(batch) * batch["position"])
        return plain._replace(
            total=self.scale * plain.total, per_slot=self.scale * plain.per_slot, metrics={"position": position}
        )

    def export(self, model, folder, options):
        super().export(model, folder, options)
        (folder / "note.txt").write_text(self.name)


def test_a_new_objective_is_one_class_and_one_registry_entry(monkeypatch, tmp_path, cli):
    monkeypatch.setitem(OBJECTIVES, TunedNorm.name, TunedNorm)
    flags = {"model": BASE, "objective": "tuned_norm", "row_length": 64, "micro_batch_size": 1}
    for steps in (1, 2):  # the second call resumes
        result = blockzoo.train(data=CHATS, eval_data=CHATS, output_dir=tmp_path / "out", max_steps=steps, **flags)

    model, losses, positions = blockzoo.load(BASE), [], []
    for batch in blockzoo.batches(model, CHATS, batch_size=1, row_length=32):  # a row for each example
        positions.append(last := int(batch["validity_mask"].sum()) - 1)
        logits = jax.jit(lambda model, ids: model(ids))(model, batch["token_ids"])
        losses.append(-jax.nn.log_softmax(logits[0, last - 1])[batch["token_ids"][0, last]])
    first = result.metrics[0]
    assert [first["loss"], result.initial_eval_loss] == pytest.approx([2 * np.mean(losses)] * 2, abs=1e-5)
    assert (first["position"], first["learning_rate"]) == (np.mean(positions), 0.125)

    before, after = tiny.read_tensors(BASE), tiny.read_tensors(tmp_path / "out")
    assert [name for name in before if not np.array_equal(before[name], after[name])] == ["model.norm.weight"]
    assert (tmp_path / "out/note.txt").read_text() == "tuned_norm"
    assert cli("plan", json=True, **flags).records[0]["optimizer_bytes"] == 2 * 16 * 4 + 4
    assert "Add --objective block_draft" in cli("plan", draft_slots=2, **flags).err
    assert "tuned_norm cannot train" in cli("plan", **flags | {"model": FIXTURES / "export"}).err


@dataclass(frozen=True)
class Reciting(Drafter):
    """It knows the right text, and gets it wrong in every second round. Its state counts the rounds."""

    text: tuple[int, ...]

    def initial_state(self, sequences):
        return jnp.zeros_like(sequences.start)

    def draft(self, state, sequences, canvas_logits, params):
        drafts = jnp.array(self.text)[sequences.start[:, None] + 1 + jnp.arange(self.draft_count)]
        return drafts * (state[:, None] % 2 == 0), state + 1


@pytest.mark.parametrize(("schedule", "forwards"), [("fused", 8), ("separate", 10)])
def test_the_speculative_decoder_takes_a_drafter_that_needs_no_canvas(schedule, forwards):
    setup = GenerationSetup(BASE, Keywords({"max_new_tokens": 20}, *GENERATION_GROUPS))
    request, model = setup.requests.build("Tea?", 0), setup.load_model()
    expected = blockzoo.generate(model, "Tea?", max_new_tokens=20).token_ids
    decoder = SpeculativeDecoder(Reciting(3, (*request.prompt, *expected)), schedule)
    settings = EngineSettings(batch_size=1, prefix_cache=0)
    engine = Engine(Runner(model, NamedSchedule(decoder)), setup.metadata.tokenizer, settings)
    (answer,) = Generator(engine).answer([request])
    # After the prefill's token, fused passes write 1, 4, 1, 4... and separate ones 1, 4, 1, 1, 1, 4...
    assert (len(expected), answer.token_ids, answer.forwards) == (18, expected, forwards)


class NegatedStack(LayerStack):
    def __call__(self, *arguments):
        output = super().__call__(*arguments)
        return output._replace(hidden=-output.hidden)


def test_a_family_may_own_its_stack_and_declare_its_caches(checkpoint, monkeypatch):
    folder, prompt = checkpoint("gemma3"), tiny.token_ids(1, 70)
    usual = blockzoo.load(folder)(prompt)
    monkeypatch.setattr(DecoderConfig, "make_stack", lambda config, layers: NegatedStack(config, layers))
    monkeypatch.setattr(DecoderConfig, "cache_of", lambda config, index: Pages())
    model = blockzoo.load(folder)
    np.testing.assert_allclose(model(prompt), -usual, atol=1e-5)
    (answer,) = blockzoo.generate(model, prompt.tolist(), max_new_tokens=5)
    logits = model(np.array([answer.prompt_token_ids + answer.token_ids]))
    assert answer.token_ids == logits[0, 69:-1].argmax(-1).tolist() and set(model.model.cache_kinds) == {Pages()}


@pytest.mark.parametrize("options", [{"model": FIXTURES / "export"}, {"model": BASE, "draft": FIXTURES / "head"}])
def test_other_values_of_sampling_parameters_trace_and_compile_nothing(options):
    events = []

    def note(event, _seconds, **_):
        events.append(event)

    for stages in ({}, {"temperature": 2}, {"presence_penalty": 1}):  # each has a program of its own
        blockzoo.generate(prompts=PROMPTS, max_new_tokens=20, **options, **stages)
    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        for sampling in [
            *released.SAMPLING.values(),
            {"temperature": 0.7, "top_k": 2},
            {"temperature": 1, "top_p": 0.5},
            {"repetition_penalty": 1.2},
        ]:
            blockzoo.generate(prompts=PROMPTS, max_new_tokens=20, **options, **sampling)
        assert events == []
        jax.jit(lambda: 1)()
        assert any("compile" in event for event in events)  # so the listener does hear
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
