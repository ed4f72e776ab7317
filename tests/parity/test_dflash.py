"""DFlash and DSpark heads against the `dflash` package, which is their authors' implementation."""

import json
from functools import cache

import dflash_heads
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from flax import nnx

import blockzoo
from blockzoo.adapters.dflash import stack_of
from blockzoo.checkpoints.heads.stored import open_head
from blockzoo.contracts.slots import Slots
from blockzoo.data.batches.batch import collate
from blockzoo.data.example import Example
from blockzoo.layers.cache.base import ConcatCache
from blockzoo.objectives.heads.dflash import DFlashDraft, DSparkDraft

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
theirs = pytest.importorskip("dflash.model")

CASES = ["llama", "qwen3", "deepseek"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return cache(lambda case: dflash_heads.write_base(tmp_path_factory.mktemp(case), case))


def their_models(base, head):
    """A DSpark head's layers are DFlash's. The package does not know its other tensors."""
    config = transformers.Qwen3Config(**{"num_target_layers": 4} | json.loads((head / "config.json").read_text()))
    drafter, tensors = theirs.DFlashDraftModel(config).eval(), tiny.read_tensors(head)
    drafter.load_state_dict({name: torch.tensor(x) for name, x in tensors.items() if "markov" not in name})
    return transformers.AutoModelForCausalLM.from_pretrained(base).eval(), drafter, tensors


@torch.no_grad()
def their_logits(models, ids, anchor):
    """[k, vocab] for the block at `anchor`, with the true tokens before each draft, and the base's for the same."""
    target, drafter, tensors = models
    output = target(torch.tensor([ids]), output_hidden_states=True)
    block = torch.tensor([[ids[anchor]] + [drafter.mask_token_id] * (drafter.block_size - 1)])
    hidden = drafter(
        target_hidden=theirs.extract_context_feature(output.hidden_states, drafter.target_layer_ids)[:, :anchor],
        noise_embedding=target.get_input_embeddings()(block),
        position_ids=torch.arange(anchor + drafter.block_size)[None],
    )
    logits = target.lm_head(hidden)[0, -3:].numpy()
    if (first := tensors.get("markov_head.markov_w1.weight")) is not None:
        logits = logits + first[ids[anchor : anchor + 3]] @ tensors["markov_head.markov_w2.weight"].T
    return logits, output.logits[0, anchor : anchor + 3].numpy()


def with_head(base, head):
    model = blockzoo.load(base)
    return open_head(str(head), model.origin).attached(model)


@pytest.mark.parametrize("case", CASES)
def test_draft_logits(base, case, tmp_path):
    head = dflash_heads.write(tmp_path / "head", dflash_heads.dflash_config(), dflash_heads.tensors())
    ids, anchors = tiny.token_ids(1, 30), jnp.array([[1, 12, 26]])

    @nnx.jit
    def our_logits(model):
        cache = model.run(ids, Slots.at(jnp.arange(30)[None], 1), ConcatCache()).cache
        return model.logits(stack_of(model).draft(jnp.asarray(ids)[0, anchors], Slots.at(anchors, 1), cache)[0])

    models = their_models(base(case), head)
    expected = [their_logits(models, ids[0].tolist(), anchor)[0] for anchor in anchors[0].tolist()]
    np.testing.assert_allclose(our_logits(with_head(base(case), head))[0], expected, atol=1e-4)


@pytest.mark.parametrize("kind", ["dflash", "dspark"])
def test_the_loss_of_a_packed_row_is_the_weighted_kl_of_each_block(base, kind, tmp_path):
    objective, config = {
        "dflash": (DFlashDraft(), dflash_heads.dflash_config()),
        "dspark": (DSparkDraft(), dflash_heads.dspark_config()),
    }[kind]
    head = dflash_heads.write(tmp_path / "head", config, dflash_heads.tensors(markov=kind == "dspark"))
    model, models = with_head(base("llama"), head), their_models(base("llama"), head)
    builder, rng = objective.row_builder(model.origin, "completion"), np.random.default_rng(0)
    examples = [Example(tiny.token_ids(1, end, seed=end)[0], ((3, end),)) for end in (9, 14)]
    segments = [builder.lay_out(example, rng) for example in examples]

    expected, shares = 0.0, 0.7 ** np.arange(3) / (0.7 ** np.arange(3)).sum()
    for example, segment in zip(examples, segments, strict=True):
        for anchor in np.flatnonzero(segment["targets_loss_mask"]).tolist():
            drafted, teacher = their_logits(models, [*example.token_ids.tolist(), 0, 0], anchor)
            drafted, teacher = jax.nn.log_softmax(drafted), jax.nn.log_softmax(teacher / 0.5)
            is_inside = anchor + 1 + np.arange(3) < len(example.token_ids)
            expected += ((np.exp(teacher) * (teacher - drafted)).sum(-1) * shares * is_inside).sum()
    found = nnx.jit(objective.loss)(model, collate([segments], 1, 26)).total
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def trained_head(base, folder, kind):
    """It has half learned two answers, so it gets some drafts right and others wrong."""
    rows = [{"messages": [{"role": "user", "content": text}]} for text in ("Tea?", "Two coffees")]
    options = {"max_steps": 25, "learning_rate": 0.01, "max_new_tokens": 40, "row_length": 128}
    blockzoo.train(base, rows, folder, objective="block_draft", head_type=kind, regenerate=True, **options)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_a_trained_head_gives_their_output_and_accepted_counts(base, case, tmp_path, monkeypatch):
    head = trained_head(base(case), tmp_path / "head", "dflash")
    drafter = theirs.DFlashDraftModel.from_pretrained(head)
    target, counts = transformers.AutoModelForCausalLM.from_pretrained(base(case)), []
    monkeypatch.setattr(theirs, "_cuda_time", lambda: 0.0)
    for prompt in ("Tea?", "Two coffees"):
        *updates, last = blockzoo.stream(base(case), prompt, draft=head, schedule="separate", max_new_tokens=30)
        ids = last.result.prompt_token_ids
        # Near its limit the package shortens its blocks, so it gets a later one.
        result = theirs.dflash_generate(drafter, target, torch.tensor([ids]), 34, [tiny.END], return_stats=True)
        assert last.result.token_ids == result.output_ids[0, len(ids) :][:30].tolist()
        written = 1 + np.cumsum(result.acceptance_lengths)
        assert last.result.forwards == len(updates) == 1 + np.searchsorted(written, len(last.result.token_ids))
        counts += result.acceptance_lengths
    assert len(set(counts)) > 2


def test_a_trained_dspark_head_accepts_what_a_slow_spelling_does(base, tmp_path):
    head = trained_head(base("llama"), tmp_path / "head", "dspark")
    answer = blockzoo.generate(base("llama"), "Tea?", draft=head, schedule="separate", max_new_tokens=30)
    models, ids = their_models(base("llama"), head), answer.prompt_token_ids + answer.token_ids
    anchor, passes = len(answer.prompt_token_ids), 0
    while anchor < len(ids) - 1:
        drafts = their_logits(models, [*ids, 0, 0], anchor)[0].argmax(-1)
        anchor, passes = anchor + 1 + np.cumprod(drafts == [*ids, -1, -1][anchor + 1 : anchor + 4]).sum(), passes + 1
    assert 8 < answer.forwards == passes < 25
