"""DFlash, DFlash 2 and DSpark heads, from training or from others' files to decoding."""

import json
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import dflash_heads
import jax
import numpy as np
import pytest
import tiny
from flax import nnx
from runs import assert_same_run, stopped

import blockzoo
from blockzoo import BlockzooError
from blockzoo.checkpoints.heads.dflash_config import read_config, written_config
from blockzoo.checkpoints.heads.stored import open_head
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.generation.drafters.dflash import propose
from blockzoo.models.decoding_weights import for_decoding, quantized
from blockzoo.objectives.registry import choose_objective
from blockzoo.ops import backend
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import TRAINING_GROUPS
from blockzoo.training.run.migrations import with_earlier_defaults

PROMPTS = ["Tea?", "Two coffees, please, and a bun"]
ROWS = [{"prompt": prompt} for prompt in PROMPTS]
OPTIONS = {"objective": "block_draft", "regenerate": True, "max_new_tokens": 24, "row_length": 128}
OPTIONS |= {"learning_rate": 0.01, "max_steps": 30}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return dflash_heads.write_base(tmp_path_factory.mktemp("base"), "llama", by_transformers=False)


@pytest.fixture(scope="module", params=["dflash", "dspark"])
def trained(request, base, tmp_path_factory):
    blockzoo.train(base, ROWS, folder := tmp_path_factory.mktemp("heads") / "head", head_type=request.param, **OPTIONS)
    return request.param, folder


def answers(base, **options):
    results = blockzoo.generate(base, PROMPTS, max_new_tokens=24, **options)
    return [result.token_ids for result in results], [result.forwards for result in results]


def test_a_head_saves_passes_and_changes_no_token(base, trained):
    for options in ({}, {"temperature": 0.3, "repetition_penalty": 1.1}):
        (expected, plain), (found, forwards) = answers(base, **options), answers(base, draft=trained[1], **options)
        assert found == expected and sum(forwards) < (1 if options else 0.7) * sum(plain)
    assert answers(base, draft=trained[1], schedule="plain") == answers(base)


def test_a_default_tree_changes_no_token(base, trained, monkeypatch):
    monkeypatch.setattr(backend, "CPU", replace(backend.CPU, ridge_slots=256))
    result = blockzoo.evaluate(base, ROWS, draft=trained[1], generate=True, max_new_tokens=24)
    assert result.schedule == "tree" and answers(base, draft=trained[1])[0] == answers(base)[0]


def test_a_small_bases_dspark_head_drafts_a_sixth_of_the_tokens_but_a_stored_run_keeps_all(base):
    metadata = CheckpointMetadata.read(base).with_config(vocab_size=49152)

    def vocabulary(metadata, **options):
        return choose_objective(metadata, {"objective": "block_draft"} | options).head_config(metadata).draft_vocab_size

    assert vocabulary(metadata) == 8192
    assert vocabulary(metadata, draft_vocab=0) is vocabulary(metadata, head_type="dflash") is None
    assert vocabulary(metadata.with_config(hidden_size=1024)) is None
    stored = SimpleNamespace(settings={"head_type": "dspark", "draft_vocab": None})
    assert with_earlier_defaults(Keywords({}, *TRAINING_GROUPS), stored).flat["draft_vocab"] == 0


def test_a_tree_saves_more_passes_than_a_chain_and_changes_no_token(base, trained):
    options = {"temperature": 1.0, "frequency_penalty": 0.3}
    chain, tree = (answers(base, draft=trained[1], schedule=name, **options) for name in ("separate", "tree"))
    assert tree[0] == answers(base, **options)[0] and sum(tree[1]) < sum(chain[1])


def test_the_default_schedule_takes_fewer_drafts_in_a_batch(base, trained):
    assert answers(base, draft=trained[1], batch_size=4)[0] == answers(base)[0]


@pytest.mark.parametrize("trained", ["dspark"], indirect=True)
def test_a_batch_verifies_as_many_drafts_as_the_confidence_layer_trusts(base, trained, tmp_path):
    head, rows = trained[1], [{"prompt": prompt} for prompt in PROMPTS]
    losses = [json.loads(line)["confidence_loss"] for line in (head / "metrics.jsonl").read_text().splitlines()]
    assert losses[-1] < 0.9 * losses[0]

    def sure_of(bias):
        """Which slots are ever verified, if every draft has the same confidence."""
        tensors = tiny.read_tensors(head)
        layer = {"weight": 0 * tensors["confidence_head.proj.weight"], "bias": np.float32([bias])}
        edited = tiny.edited(
            head, tmp_path / str(bias), tensors | {f"confidence_head.proj.{x}": layer[x] for x in layer}
        )
        result = blockzoo.evaluate(base, rows, draft=edited, generate=True, max_new_tokens=24)
        assert answers(base, draft=edited)[0] == answers(base)[0]
        return [share is not None for share in result.acceptance]

    # For two rows on a CPU, three drafts take a step about 1.2 times as long as one: (1 + c + c² + c³) / (1 + c).
    assert sure_of(-1) == [True, False, False]
    assert sure_of(1) == [True, True, True]


@pytest.mark.parametrize("kind", ["dspark", "dflash2"])
def test_a_draft_vocabulary_holds_the_commonest_tokens_and_is_all_that_drafting_reads(base, kind, tmp_path):
    options = OPTIONS | {"head_type": kind, "draft_vocab": 12, "slot_weights": "reach"}
    blockzoo.train(base, ROWS, head := tmp_path / "head", **options)
    tensors, (expected, plain) = tiny.read_tensors(head), answers(base)
    ids, counts = tensors["d2t"] + np.arange(12), Counter(x for ids in expected for x in [*ids, tiny.END])
    assert len(counts) > 12 and [count for _, count in counts.most_common(12)] == sorted(map(counts.get, ids))[::-1]
    assert tiny.read_json(head / "config.json")["draft_vocab_size"] == 12 and tensors["d2t"].dtype == np.int64
    np.testing.assert_array_equal(tensors["lm_head.weight"], tiny.read_tensors(base)["lm_head.weight"][ids])
    quantize = {"quantize": "int8"} if kind == "dspark" else {}
    found, forwards = answers(base, draft=head, schedule="separate", **quantize)
    assert found == answers(base, **quantize)[0] and sum(forwards) < 0.7 * sum(plain)

    (head / "model.safetensors").unlink()
    blockzoo.train(base, [], head, export_only=True, **options)  # the checkpoint knows the vocabulary without the data
    tiny.assert_same_tensors(tiny.read_tensors(head), tensors)

    model = quantized(blockzoo.load(base), "int8")
    graph, weights = nnx.split(for_decoding(open_head(str(head), model.origin).attached(model)))
    logits = jax.jit(lambda weights: propose(nnx.merge(graph, weights), jax.numpy.ones((1, 3, 32))).logits)
    program = logits.lower(weights).as_text()
    assert "tensor<12x32xi8>" in program and f"{tiny.VOCAB}x32" not in program
    assert "blockzoo_matmul" in program or not model.backend.native_kernels()


@pytest.mark.parametrize(
    ("kind", "changes", "windows", "causal"),
    [
        ("dflash", dflash_heads.WINDOWS, [6, None], [True, False]),
        ("dflash2", dflash_heads.WINDOWS, [6, None], [False, False]),
        ("dspark", dflash_heads.WINDOWS | {"sliding_window_non_causal": True}, [6, None], [False, False]),
        (None, dflash_heads.WINDOWS | {"use_sliding_window": False}, [None, None], [True, False]),
        (None, {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}, [None, 6], [False, True]),
        (None, {"use_swa": True, "swa_window_size": 9}, [9, 9], [False, False]),
        (None, {"causal": True, "sliding_window": 6}, [None, None], [True, True]),
    ],
)
def test_each_spelling_of_windows_is_read_and_survives_an_export(kind, changes, windows, causal):
    stored = dflash_heads.speculators_config(kind, **changes) if kind else dflash_heads.dflash_config(**changes)
    config = read_config(stored)
    for read in (config, read_config(written_config(config, 4))):
        assert ([*map(read.window_of, (0, 1))], [*map(read.is_causal_in, (0, 1))]) == (windows, causal)
        assert read.head_type == (kind or "dflash")


def test_a_run_resumes_and_another_goes_on_from_its_head(base, trained, tmp_path):
    kind, whole = trained
    stopped(base, ROWS, tmp_path / "out", at=11, head_type=kind, **OPTIONS)
    first = blockzoo.train(base, ROWS, tmp_path / "out", head_type=kind, **OPTIONS).metrics
    assert_same_run(tmp_path / "out", whole)

    gently = OPTIONS | {"max_steps": 1, "learning_rate": 1e-9}
    (again,) = blockzoo.train(base, ROWS, tmp_path / "more", draft=whole, **gently).metrics
    assert again["loss"] < first[0]["loss"] / 2
    assert tiny.read_json(tmp_path / "more/config.json") == tiny.read_json(whole / "config.json")
    for name, tensor in tiny.read_tensors(tmp_path / "more").items():
        np.testing.assert_allclose(tensor, tiny.read_tensors(whole)[name], atol=1e-6)
    moved = tiny.edited(whole, tmp_path / "moved")
    assert len(blockzoo.train(base, ROWS, tmp_path / "more", draft=moved, **gently | {"max_steps": 2}).metrics) == 2
    with pytest.raises(BlockzooError, match="has --draft-slots 3, which cannot change"):
        blockzoo.train(base, ROWS, tmp_path / "other", draft=whole, draft_slots=7, **OPTIONS)
    with pytest.raises(BlockzooError, match="keeps its vocabulary"):
        blockzoo.train(base, ROWS, tmp_path / "other", draft=whole, draft_vocab=9, **OPTIONS)


def test_every_layout_of_a_head_drafts_the_same(base, trained, tmp_path, caplog):
    kind, ours = trained
    config, tensors, of_base = tiny.read_json(ours / "config.json"), tiny.read_tensors(ours), tiny.read_tensors(base)
    inputs, expected = config.get("dflash_config", config), answers(base, draft=ours)
    tables = {"embed_tokens.weight": of_base["model.embed_tokens.weight"], "lm_head.weight": of_base["lm_head.weight"]}
    assert answers(base, draft=dflash_heads.write(tmp_path / "authors", config, tensors | tables)) == expected

    # A draft vocabulary of just the tokens that are written can only help.
    ids = np.unique(np.concatenate(expected[0]))
    reduced = {"lm_head.weight": tables["lm_head.weight"][ids], "d2t": ids - np.arange(len(ids))}
    reduced |= {name: x[ids] for name, x in tensors.items() if "markov_w2" in name} | {"t2d": np.ones(tiny.VOCAB, bool)}
    wrapped = {"speculators_model_type": kind, "mask_token_id": inputs["mask_token_id"]}
    wrapped |= {"aux_hidden_state_layer_ids": [index + 1 for index in inputs["target_layer_ids"]]}
    wrapped |= {key: config[key] for key in ("block_size", "markov_rank") if key in config}
    wrapped["transformer_layer_config"] = {key: config[key] for key in dflash_heads.LAYERS}
    assert answers(base, draft=dflash_heads.write(tmp_path / "wrapped", wrapped, tensors)) == expected
    small = dflash_heads.write(tmp_path / "small", wrapped | {"draft_vocab_size": len(ids)}, tensors | reduced)
    found = answers(base, draft=small)
    assert found[0] == expected[0] and sum(found[1]) <= sum(expected[1]) + 1

    blockzoo.train(base, ROWS, tmp_path / "more", draft=small, **OPTIONS | {"max_steps": 1, "learning_rate": 1e-9})
    assert answers(base, draft=tmp_path / "more") == found


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (dflash_heads.dflash_config(hidden_size=48), "another base: .* hidden size"),
        (dflash_heads.dflash_config(num_target_layers=9), "count of layers"),
        (dflash_heads.dflash_config(intermediate_size=8), "do not fit its config.json: layers.0.mlp"),
        (dflash_heads.dflash_config(block_size=1), "drafts 0 tokens"),
        (dflash_heads.dflash_config(architectures=["DFlash3DraftModel"]), "'architectures' is"),
        (dflash_heads.dflash_config(**dflash_heads.WINDOWS | {"sliding_window": 3}), "shorter than a block of 4"),
        (dflash_heads.dflash_config(layer_types=["sliding_attention"]), "must name all 2 layers"),
        (dflash_heads.dflash_config(attention_value_scale=0.5), "attention_value_scale is 0.5"),
        (dflash_heads.dflash2_config(), "do not fit its config.json: candidate_selector"),
        (dflash_heads.speculators_config("dflash2", conv_group_size=5), "conv_group_size that divides"),
        (dflash_heads.dspark_config(markov_head_type="rnn"), "markov_head_type is 'rnn'"),
        (dflash_heads.dspark_config(), "do not fit its config.json: markov_head"),
        (dflash_heads.speculators_config("eagle3"), "of the type 'eagle3'"),
        (dflash_heads.speculators_config("dflash", aux_hidden_state_layer_ids=[0, 1]), "from 1 on"),
    ],
)
def test_a_head_that_would_run_wrongly_is_refused(base, tmp_path, config, message):
    head = dflash_heads.write(tmp_path / "head", config, dflash_heads.tensors())
    with pytest.raises(BlockzooError, match=message):
        blockzoo.generate(base, "Hi", draft=head)
    with pytest.raises(BlockzooError, match="is a draft head, not a model"):
        blockzoo.load(head)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head_type": "dflash"}, "--head-type does not apply to causal_lm"),
        ({"regenerate": True}, "--regenerate is for a draft head"),
        ({"objective": "block_draft", "max_new_tokens": 5}, "for the answers of --regenerate"),
        ({"objective": "block_draft", "lora_rank": 2, "head_layers": 2}, "adapter head has no layers"),
        ({"objective": "block_draft", "head_type": "dspark", "lora_rank": 4}, "has no adapters"),
        ({"objective": "block_draft", "head_type": "adapter", "draft_vocab": 9}, "Leave --draft-vocab out"),
        ({"draft_vocab": 9}, "--draft-vocab does not apply to causal_lm"),
    ],
)
def test_flags_that_do_not_go_together(base, tmp_path, options, message):
    with pytest.raises(BlockzooError, match=message):
        blockzoo.train(base, tiny.CHATS, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_fine_tune_of_the_base_takes_the_head_with_a_warning(base, trained, tmp_path, caplog):
    tuned = tiny.edited(base, tmp_path / "tuned", {name: x * 1.02 for name, x in tiny.read_tensors(base).items()})
    assert answers(tuned, draft=trained[1])[0] == answers(tuned)[0]
    assert "has other weights than the base" in caplog.text


def test_plan_counts_the_heads_moments(base, trained, cli):
    (plan,) = cli("plan", model=base, objective="block_draft", draft=trained[1], max_length=32, json=True).records
    (new,) = cli("plan", model=base, objective="block_draft", head_type=trained[0], max_length=32, json=True).records
    head_bytes = sum(tensor.nbytes for tensor in tiny.read_tensors(trained[1]).values())
    assert plan["optimizer_bytes"] == new["optimizer_bytes"] == pytest.approx(2 * head_bytes, abs=16)


def test_an_adapter_head_goes_on_from_a_stored_one(llama, random_head, tmp_path):
    options = {"objective": "block_draft", "max_steps": 1, "learning_rate": 1e-9}
    blockzoo.train(llama, tiny.CHATS, tmp_path / "out", draft=random_head, **options)
    for name, tensor in tiny.read_tensors(random_head).items():
        np.testing.assert_allclose(tiny.read_tensors(tmp_path / "out")[name], tensor, atol=1e-6)


def test_the_default_is_dspark_but_a_stored_adapter_run_goes_on_as_it_began(base, tmp_path):
    options = {"objective": "block_draft", "max_steps": 2}
    blockzoo.train(base, tiny.CHATS, tmp_path / "new", **options)
    assert tiny.read_json(tmp_path / "new/config.json")["markov_rank"]
    stopped(base, tiny.CHATS, tmp_path / "older", at=1, head_type="adapter", **options)
    blockzoo.train(base, tiny.CHATS, tmp_path / "older", **options)
    assert tiny.read_json(tmp_path / "older/config.json")["block_draft"]["rank"] == 32
