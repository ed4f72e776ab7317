"""DFlash and DSpark heads, from training or from others' files to decoding."""

import dflash_heads
import numpy as np
import pytest
import tiny
from runs import assert_same_run, stopped

import blockzoo
from blockzoo import BlockzooError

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


def test_the_default_schedule_takes_fewer_drafts_in_a_batch(base, trained):
    assert answers(base, draft=trained[1], batch_size=4)[0] == answers(base)[0]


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


def test_every_layout_of_a_head_drafts_the_same(base, trained, tmp_path, caplog):
    kind, ours = trained
    config, tensors, of_base = tiny.read_json(ours / "config.json"), tiny.read_tensors(ours), tiny.read_tensors(base)
    inputs, expected = config.get("dflash_config", config), answers(base, draft=ours)
    tables = {"embed_tokens.weight": of_base["model.embed_tokens.weight"], "lm_head.weight": of_base["lm_head.weight"]}
    with_tables = tensors | tables | {"confidence_head.proj.weight": np.ones((1, 9), "f")}
    assert answers(base, draft=dflash_heads.write(tmp_path / "authors", config, with_tables)) == expected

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
        (dflash_heads.dflash_config(architectures=["DFlash2DraftModel"]), "'architectures' is"),
        (dflash_heads.dflash_config(layer_types=["sliding_attention"] * 2), "sliding window"),
        (dflash_heads.dflash_config(final_logit_softcapping=30.0), "final_logit_softcapping is 30"),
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
