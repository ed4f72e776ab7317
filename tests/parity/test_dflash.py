"""DFlash, DFlash 2 and DSpark heads against the `dflash` package, which is their authors' implementation."""

import json
from dataclasses import replace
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
from blockzoo.adapters.lora import Adapter
from blockzoo.checkpoints.heads.stored import open_head
from blockzoo.contracts.slots import Slots
from blockzoo.data.batches.batch import collate
from blockzoo.data.example import Example
from blockzoo.generation.drafters.dflash import propose
from blockzoo.layers.cache.base import ConcatCache
from blockzoo.objectives.heads.dflash import DFlashDraft
from blockzoo.sharding.parameters import named_variables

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
    tensors = {name: torch.tensor(x, requires_grad=x.dtype.kind == "f") for name, x in tiny.read_tensors(head).items()}
    has_selector = config.architectures == ["DFlash2DraftModel"]
    drafter = (theirs.DFlash2DraftModel if has_selector else theirs.DFlashDraftModel)(config).eval()
    drafter.load_state_dict(
        {name: tensors[name.replace("codebook.weight", "codebook")] for name in drafter.state_dict()}
    )
    return transformers.AutoModelForCausalLM.from_pretrained(base).eval().requires_grad_(False), drafter, tensors


def their_outputs(models, ids, anchor):
    """The head's outputs [k, d] for the block at `anchor`, and the base's logits for the same tokens."""
    target, drafter, _ = models
    output = target(torch.tensor([ids]), output_hidden_states=True)
    block = torch.tensor([[ids[anchor]] + [drafter.mask_token_id] * (drafter.block_size - 1)])
    scale = theirs._draft_value(drafter.config, "input_embedding_scale", 1.0)
    hidden = drafter(
        target_hidden=theirs.extract_context_feature(output.hidden_states, drafter.target_layer_ids)[:, :anchor],
        noise_embedding=theirs._raw_input_embeddings(target, block, scale),
        position_ids=torch.arange(anchor + drafter.block_size)[None],
    )
    return hidden[0, -3:], output.logits[0, anchor : anchor + 3]


def their_logits(models, hidden, previous):
    """[k, vocab], with the tokens `previous` before the drafts."""
    target, drafter, tensors = models
    logits = drafter.compute_logits(hidden, target.lm_head)
    if (first := tensors.get("markov_head.markov_w1.weight")) is None:
        return logits
    return logits + first[previous] @ tensors["markov_head.markov_w2.weight"].T


def with_head(base, head):
    model = blockzoo.load(base)
    return open_head(str(head), model.origin).attached(model)


@nnx.jit
def our_proposals(model, ids, anchors, parents):
    """For a block at each anchor: its logits, and the children [k, blocks, parents, vocab] of the same parents."""
    cache = model.run(ids, Slots.at(jnp.arange(ids.shape[1])[None], 1), ConcatCache()).cache
    proposal = propose(model, stack_of(model).draft(ids[0, anchors], Slots.at(anchors, 1), cache)[0][0])
    parents = jnp.tile(parents, (anchors.size, 1))
    return proposal.logits, jnp.stack([proposal.children(slot, parents).by_token(tiny.VOCAB) for slot in range(3)])


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        *((case, {}) for case in CASES),
        ("llama", dflash_heads.WINDOWS),
        ("llama", dflash_heads.WINDOWS | {"is_causal": False}),
        (
            "llama",
            {"is_causal": True, "input_embedding_scale": 3, "output_multiplier": 2, "final_logit_softcapping": 1},
        ),
    ],
)
@torch.no_grad()
def test_draft_logits(base, case, changes, tmp_path):
    head = dflash_heads.write(tmp_path / "head", dflash_heads.dflash_config(**changes), dflash_heads.tensors())
    ids, anchors, models = tiny.token_ids(1, 30), [1, 12, 26], their_models(base(case), head)
    expected = [their_logits(models, their_outputs(models, ids[0].tolist(), x)[0], None) for x in anchors]
    found, _ = our_proposals(with_head(base(case), head), jnp.asarray(ids), jnp.array([anchors]), jnp.array([0]))
    np.testing.assert_allclose(found, np.stack(expected), atol=1e-4)


@torch.no_grad()
def test_the_selector_scores_each_parents_children_as_theirs(base, tmp_path):
    config = dflash_heads.dflash2_config(**dflash_heads.WINDOWS)
    head = dflash_heads.write(tmp_path / "head", config, dflash_heads.tensors(selector=True))
    ids, anchors, parents, models = tiny.token_ids(1, 30), [1, 12, 26], [7, 90], their_models(base("llama"), head)
    inputs = map(jnp.asarray, (ids, [anchors], parents))
    found = jax.nn.softmax(our_proposals(with_head(base("llama"), head), *inputs)[1])
    for block, anchor in enumerate(anchors):
        hidden = their_outputs(models, ids[0].tolist(), anchor)[0]
        for slot in range(3):
            _, tokens, chances = models[1].propose(
                hidden[slot].expand(2, 1, -1), torch.tensor(parents), models[0].lm_head, 1
            )
            expected = torch.zeros(2, tiny.VOCAB).scatter(1, tokens[:, 0], chances[:, 0])
            np.testing.assert_allclose(found[slot, block], expected, atol=1e-5)


def slow_losses(models, ids, anchor):
    """For each slot of a block: its loss, its probability of the label, and its confidence layer's loss."""
    _, drafter, tensors = models
    previous, labels = torch.tensor(ids[anchor : anchor + 3]), torch.tensor(ids[anchor + 1 : anchor + 4])
    hidden, teacher = their_outputs(models, ids, anchor)
    teacher = teacher / 0.5
    vocabulary = torch.arange(tiny.VOCAB)
    if "d2t" in tensors:
        vocabulary = torch.arange(len(tensors["d2t"])) + tensors["d2t"]
        markov = tensors["markov_head.markov_w1.weight"][previous]
        logits = hidden @ tensors["lm_head.weight"].T + markov @ tensors["markov_head.markov_w2.weight"].T
    else:
        logits = their_logits(models, hidden, previous)
    wanted = teacher[:, vocabulary].softmax(-1)

    def divergence(wanted, logits):
        return (wanted * ((wanted / wanted.sum(-1, keepdim=True)).log() - logits.log_softmax(-1))).sum(-1)

    losses, vocabulary = divergence(wanted, logits), vocabulary.expand(3, -1)
    if selector := getattr(drafter, "candidate_selector", None):
        logits, vocabulary = logits.topk(selector.top_k)
        query = selector.predecessor_codebook(previous) * selector.hidden_projection(hidden)
        logits = logits + (query[:, None] * selector.successor_codebook(vocabulary)).sum(-1)
        losses = losses + divergence(wanted.gather(1, vocabulary), logits)
    is_label = vocabulary == labels[:, None]
    chances, confidence_losses = (logits.softmax(-1) * is_label).sum(-1).detach(), torch.zeros(3)
    if (weight := tensors.get("confidence_head.proj.weight")) is not None:
        guess = (torch.cat([hidden, markov], -1).detach() @ weight[0] + tensors["confidence_head.proj.bias"]).sigmoid()
        accepted = (1 - (logits.softmax(-1) - wanted).abs().sum(-1) / 2).detach() * is_label.any(-1)
        confidence_losses = torch.nn.functional.binary_cross_entropy(guess, accepted, reduction="none")
    return losses, chances, confidence_losses


def small_dspark():
    """With windows and a confidence layer, and with an output matrix of its own for two thirds of the tokens."""
    ids = np.flatnonzero(np.arange(tiny.VOCAB) % 3)
    tensors = dflash_heads.tensors(markov=True, draft_vocab=len(ids), confidence=True)
    output = np.random.default_rng(0).normal(0, 0.5, (len(ids), 32)).astype("f")
    config = dflash_heads.dspark_config(draft_vocab_size=len(ids), **dflash_heads.WINDOWS)
    return config, tensors | {"lm_head.weight": output, "d2t": ids - np.arange(len(ids))}


@pytest.mark.parametrize(
    ("config", "tensors", "slot_weights"),
    [
        (dflash_heads.dflash_config(), dflash_heads.tensors(), "decay"),
        (dflash_heads.dflash2_config(), dflash_heads.tensors(selector=True), "reach"),
        (*small_dspark(), "reach"),
    ],
    ids=["dflash", "dflash2", "dspark"],
)
def test_the_loss_of_a_packed_row_and_its_gradient_equal_a_slow_spelling(base, config, tensors, slot_weights, tmp_path):
    head, objective = dflash_heads.write(tmp_path / "head", config, tensors), DFlashDraft(slot_weights=slot_weights)
    model, models = with_head(base("llama"), head), their_models(base("llama"), head)
    builder, rng = objective.row_builder(model.origin, "completion"), np.random.default_rng(0)
    examples = [Example(tiny.token_ids(1, end, seed=end)[0], ((3, end),)) for end in (9, 14)]
    segments = [builder.lay_out(example, rng) for example in examples]

    expected = minimised = 0
    for example, segment in zip(examples, segments, strict=True):
        for anchor in np.flatnonzero(segment["targets_loss_mask"]).tolist():
            losses, chances, confidence_losses = slow_losses(models, [*example.token_ids.tolist(), 0, 0], anchor)
            inside = range(min(3, len(example.token_ids) - anchor - 1))
            for slot in inside:
                decay = 0.7**slot / 2.19
                reach = sum((0.5 + 0.5 * chances[: last + 1]).prod() for last in inside[slot:]) / 6
                expected += decay * losses[slot].item()
                minimised += (reach if slot_weights == "reach" else decay) * losses[slot] + decay * confidence_losses[
                    slot
                ]
    minimised.backward()

    model = model.with_backend(replace(model.backend, loss_chunk=12))  # four chunks, of which the last is empty
    gradient = nnx.value_and_grad(lambda *inputs: objective.loss(*inputs).total, argnums=nnx.DiffState(0, Adapter))
    total, gradients = nnx.jit(gradient)(model, collate([segments], 1, 32))
    np.testing.assert_allclose(total, expected, rtol=1e-5)
    weights = models[2] | dict(models[1].named_parameters())
    for name, found in named_variables(gradients["model"]["head"]).items():
        wanted = weights[name].grad.numpy()
        np.testing.assert_allclose(found[...], wanted, atol=1e-4 * np.abs(wanted).max(), err_msg=name)


def trained_head(base, folder, **options):
    """It has half learned two answers, so it gets some drafts right and others wrong."""
    rows = [{"messages": [{"role": "user", "content": text}]} for text in ("Tea?", "Two coffees")]
    options |= {"max_steps": 25, "learning_rate": 0.01, "max_new_tokens": 40, "row_length": 128}
    blockzoo.train(base, rows, folder, objective="block_draft", regenerate=True, **options)
    return folder


@pytest.mark.parametrize(("case", "kind"), [("llama", "dflash"), ("qwen3", "dflash2"), ("deepseek", "windows")])
def test_a_trained_head_gives_their_output_and_accepted_counts(base, case, kind, tmp_path, monkeypatch):
    options = {"head_type": kind}
    if kind == "windows":  # it goes on from a head as `speculators` writes it by default
        config = dflash_heads.speculators_config("dflash")
        config["transformer_layer_config"] |= {"layer_types": ["sliding_attention"] * 2, "sliding_window": 6}
        options = {"draft": dflash_heads.write(tmp_path / "published", config, dflash_heads.tensors())}
    head = trained_head(base(case), tmp_path / "head", **options)
    kind_of_theirs = theirs.DFlash2DraftModel if kind == "dflash2" else theirs.DFlashDraftModel
    drafter, loading = kind_of_theirs.from_pretrained(head, output_loading_info=True)
    assert not any(loading.values())
    attention = drafter.layers[0].self_attn
    assert (attention.sliding_window, attention.is_causal) == ((6, True) if kind == "windows" else (None, False))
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


@torch.no_grad()
def test_a_trained_dspark_head_accepts_what_a_slow_spelling_does(base, tmp_path):
    head = trained_head(base("llama"), tmp_path / "head", head_type="dspark")
    answer = blockzoo.generate(base("llama"), "Tea?", draft=head, schedule="separate", max_new_tokens=30)
    models, ids = their_models(base("llama"), head), answer.prompt_token_ids + answer.token_ids
    anchor, passes = len(answer.prompt_token_ids), 0
    while anchor < len(ids) - 1:
        hidden = their_outputs(models, [*ids, 0, 0], anchor)[0]
        drafts = their_logits(models, hidden, [*ids, 0, 0][anchor : anchor + 3]).argmax(-1).numpy()
        anchor, passes = anchor + 1 + np.cumprod(drafts == [*ids, -1, -1][anchor + 1 : anchor + 4]).sum(), passes + 1
    assert 8 < answer.forwards == passes < 25


@pytest.mark.parametrize("case", ["gemma3", "gemma4-edge"])
@torch.no_grad()
def test_a_new_head_on_a_scaled_embedding_drafts_the_same_in_the_package(checkpoint, case, tmp_path):
    """The package takes the table's bare rows, as vLLM does. A head that does not say so gets the family's scale."""
    base, head = checkpoint(case), tmp_path / "head"
    blockzoo.train(base, tiny.CHATS, head, objective="block_draft", head_type="dflash", head_layers=1, max_steps=1)
    ids, config, models = tiny.token_ids(1, 30), tiny.read_json(head / "config.json"), their_models(base, head)

    def assert_same_as_the_package(folder):
        model = with_head(base, folder)
        found, _ = our_proposals(model, jnp.asarray(ids), jnp.array([[12]]), jnp.array([0]))
        expected = their_logits(models, their_outputs(models, ids[0].tolist(), 12)[0], None).numpy()
        np.testing.assert_allclose(found[0], model.config.transform_logits(expected), atol=1e-4)

    assert_same_as_the_package(head)
    assert config["dflash_config"].pop("input_embedding_scale") == 1  # without the key, llama.cpp would scale
    models[1].config.dflash_config["input_embedding_scale"] = config["hidden_size"] ** 0.5
    assert_same_as_the_package(dflash_heads.write(tmp_path / "silent", config, tiny.read_tensors(head)))
