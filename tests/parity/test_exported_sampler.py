"""`transformers`, with the sampler that an export carries, against blockzoo's own decoding."""

import itertools

import pytest
import tiny

import blockzoo

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

PROMPTS = [[9], [*range(30, 38)], [*range(50, 61)]]


def their_answers(folder, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    padded = torch.tensor([[-1] * (11 - len(prompt)) + prompt for prompt in PROMPTS])
    output = model.generate(input_ids=padded.clamp(min=0), attention_mask=padded >= 0, pad_token_id=-1, **options)
    return [[token for token in row if token >= 0] for row in output[:, 11:].tolist()]


def our_answers(folder, **options):
    return [answer.token_ids for answer in blockzoo.generate(folder, PROMPTS, **options)]


@pytest.mark.parametrize(
    ("case", "contract"),
    [
        *itertools.product(["llama", "deepseek"], tiny.CONTRACTS),
        ("mistral", tiny.SAME_POSITION),
        ("olmo3", tiny.SHIFTED),
    ],
)
def test_it_gives_our_tokens(checkpoint, case, contract, cli, tmp_path):
    assert cli("convert", model=checkpoint(case), output_dir=tmp_path / "first", contract=contract).status == 0
    stop = our_answers(tmp_path / "first", max_new_tokens=22)[1][13]
    tiny.edit_json(tmp_path / "first/generation_config.json", eos_token_id=stop)
    assert cli("convert", model=tmp_path / "first", output_dir=tmp_path / "out").status == 0
    seen = set()
    for options in ({}, {"threshold": 0.09}, {"threshold": 0.0}, {"repetition_penalty": 1.5}):
        expected = our_answers(tmp_path / "out", max_new_tokens=22, **options)
        assert their_answers(tmp_path / "out", max_new_tokens=22, **options) == expected
        seen.add(str(expected))
        assert options or expected[1][-1] == stop
    assert len(seen) > 2


@pytest.mark.parametrize("case", list({model_type: case for case, (model_type, _) in tiny.CASES.items()}.values()))
def test_every_family_is_refused_as_a_causal_model_and_decodes_with_its_code(checkpoint, case, cli, tmp_path):
    for name in ("hf", "stock"):
        assert cli("convert", model=checkpoint(case), output_dir=tmp_path / name, block_size=4, format=name).status == 0
    with pytest.raises(ValueError, match="trust_remote_code"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf", trust_remote_code=False)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "stock", trust_remote_code=False)
    own = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf", trust_remote_code=True)
    assert own.config.block_diffusion["base_model_type"] == stock.config.model_type != own.config.model_type
    assert not own.is_backend_compatible()
    assert getattr(own.config, "rope_parameters", None) == getattr(stock.config, "rope_parameters", None)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "hf", trust_remote_code=False).eos_token_id == tiny.END
    assert blockzoo.load(tmp_path / "hf").config == blockzoo.load(tmp_path / "stock").config
    torch.testing.assert_close(own.state_dict(), stock.state_dict(), atol=0, rtol=0)
    assert their_answers(tmp_path / "hf", max_new_tokens=5) == their_answers(tmp_path / "stock", max_new_tokens=5)


def test_transformers_splits_text_as_we_do_whatever_class_the_base_declares(checkpoint, tmp_path):
    base = tiny.edited(checkpoint("olmo3"), tmp_path / "base")
    stored = tiny.read_json(base / "tokenizer.json")
    stored["model"]["vocab"][".Ċ"], stored["model"]["merges"] = 260, [[".", "Ċ"]]  # GPT-2's own pattern parts these two
    tiny.edit_json(
        base / "tokenizer.json", model=stored["model"], pre_tokenizer=stored["pre_tokenizer"] | {"use_regex": False}
    )
    tiny.edit_json(base / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    blockzoo.save(model := blockzoo.to_block_diffusion(blockzoo.load(base)), tmp_path / "out")
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=True).encode("Hi.\n")
    assert theirs == model.tokenizer.encode("Hi.\n") and 260 in theirs


@pytest.mark.parametrize("layout", ["hf", "sdar"])
def test_a_copy_without_the_sampler_does_not_decode_causally(checkpoint, layout, cli, tmp_path):
    cli("convert", model=checkpoint("qwen3"), output_dir=tmp_path / "out", contract=tiny.SAME_POSITION, format=layout)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    model.save_pretrained(tmp_path / "copy")
    assert not model.is_backend_compatible()
    with pytest.raises(ValueError, match="needs its own sampler"):
        their_answers(tmp_path / "copy", max_new_tokens=2)


def test_its_default_threshold_is_ours():
    from blockzoo.checkpoints.shipped.generate import _DEFAULTS
    from blockzoo.options.generation import SamplingOptions

    assert _DEFAULTS["threshold"] == SamplingOptions.threshold


def test_it_samples_when_asked_and_refuses_what_it_cannot_do(llama, tmp_path):
    blockzoo.save(blockzoo.to_block_diffusion(blockzoo.load(llama)), out := tmp_path / "out")
    torch.manual_seed(0)
    greedy = their_answers(out, max_new_tokens=8)
    assert their_answers(out, max_new_tokens=8, do_sample=True, top_k=1) == greedy
    assert their_answers(out, max_new_tokens=8, do_sample=True, temperature=2.0) != greedy
    at_once = their_answers(out, generation_config=transformers.GenerationConfig(max_new_tokens=8, threshold=0.0))
    assert at_once == their_answers(out, max_new_tokens=8, threshold=0.0, num_beams=1) != greedy
    for options in ({"num_beams": 2}, {"generation_config": transformers.GenerationConfig(num_beams=2)}):
        with pytest.raises(ValueError, match="does not take num_beams"):
            their_answers(out, **options)
    with pytest.raises(ValueError, match="no room"):
        their_answers(out, max_length=3)

    pipeline = transformers.pipeline("text-generation", str(out), trust_remote_code=True)
    (piped,) = pipeline("Hi", do_sample=False, max_new_tokens=8, return_tensors=True)
    assert piped["generated_token_ids"][2:] == blockzoo.generate(out, "Hi", raw=True, max_new_tokens=8).token_ids


@pytest.mark.parametrize("case", ["qwen3", "qwen3-moe"])
def test_the_sdar_layout_runs_in_transformers_and_in_blockzoo(checkpoint, case, cli, tmp_path):
    settings = {"model": checkpoint(case), "contract": tiny.SAME_POSITION}
    assert cli("convert", output_dir=tmp_path / "stock", **settings).status == 0
    assert cli("convert", output_dir=tmp_path / "sdar", format="sdar", **settings).status == 0
    expected = our_answers(tmp_path / "stock", max_new_tokens=9)
    assert our_answers(tmp_path / "sdar", max_new_tokens=9) == expected
    assert their_answers(tmp_path / "sdar", max_new_tokens=9) == expected
    tiny.edit_json(tmp_path / "sdar/config.json", rope_theta=123.0)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "sdar", trust_remote_code=True).rope_theta == 123.0
