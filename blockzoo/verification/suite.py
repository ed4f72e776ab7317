"""All that blockzoo asks of an architecture, for its author's own tests."""

import json
import math
import string
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tokenizers
from flax import nnx

from blockzoo.checkpoints.export.save import save
from blockzoo.checkpoints.load import load
from blockzoo.checkpoints.metadata import CONFIG, CheckpointMetadata, Source
from blockzoo.checkpoints.tensors import shards
from blockzoo.checkpoints.tensors.description import count_parameters, describe
from blockzoo.errors import BlockzooError
from blockzoo.generation.api import generate
from blockzoo.sharding.parameters import named_variables
from blockzoo.training.evaluation.evaluate import evaluate
from blockzoo.training.train import train
from blockzoo.verification.conformance import check
from blockzoo.verification.parity import parity
from blockzoo.verification.probe import forward_logits
from blockzoo.verification.properties import REORDERED
from blockzoo.verification.reference import Reference

_ROWS = [{"prompt": "a flat white", "completion": " with oat milk"}, {"prompt": "tea", "completion": " and a scone"}]
_TRAINING: dict[str, Any] = {"max_steps": 2, "batch_size": 1, "learning_rate": 0.01}
_DECODED = 100  # tokens; under a small window, the cache is overwritten more than once
_TOKENS = ("<unk>", "<end>", "<mask>", " ", *string.ascii_lowercase)
_MAX_PARAMETERS = 10**7


def assert_conformance(model: Mapping[str, Any] | Source, *, with_parity: bool = True) -> None:
    """Raise AssertionError unless an architecture loads, saves, decodes and trains rightly.

    `model` is the content of a tiny config.json, which gets random weights, or a tiny checkpoint with a tokenizer.
    Without `with_parity`, nothing is compared with `transformers`, so a wrong formula goes unnoticed.
    """
    if with_parity:
        Reference.require()
    with TemporaryDirectory() as temporary:
        work = Path(temporary)
        source = _random_checkpoint(model, work / "model") if isinstance(model, Mapping) else model
        metadata = CheckpointMetadata.read(source)
        if with_parity:
            with _part("parity"):
                _require(compared := parity(source), repr(compared))
        with _part("check"):
            _require(checked := check(source), repr(checked))
        with _part("saving"):
            _round_trip(source, work / "saved")
        with _part("decoding"):
            _decodes_as_uncached(source)
        with _part("--quantize int8"):
            generate(source, "tea", max_new_tokens=2, quantize="int8")
        runs: list[dict[str, Any]] = [
            {"objective": "causal_lm"},
            {"objective": "joint", "lora_rank": 2},
            *({"objective": "block_diffusion", "contract": name} for name in metadata.architecture.contracts),
            {"objective": "block_draft", "head_type": "adapter"},
            *[{"objective": "block_draft", "head_type": "dspark"}] * (metadata.config.num_hidden_layers > 1),
        ]
        for number, options in enumerate(runs):
            with _part(f"training with {options}"):
                _trains(source, work / f"run-{number}", options)


@contextmanager
def _part(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a plug-in's code may raise anything
        raise AssertionError(f"The architecture fails in {name}: {error}") from error


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise AssertionError(fault)


def _round_trip(source: Source, folder: Path) -> None:
    save(model := load(source), folder)
    reloaded = named_variables(load(folder))
    for name, variable in named_variables(model).items():
        _require(np.array_equal(variable[...], reloaded[name][...]), f"{name} comes back with other values.")


def _trains(source: Source, folder: Path, options: dict[str, Any]) -> None:
    is_head = "head_type" in options
    result = train(source, _ROWS, folder, eval_data=None if is_head else _ROWS, **_TRAINING, **options)
    _require(all(0 < step["grad_norm"] < math.inf for step in result.metrics), "A gradient is zero or not finite.")
    if is_head:
        _decodes_as_uncached(source, draft=str(folder), schedule="fused")
        return
    exported, trained = evaluate(folder, _ROWS).loss, result.eval_loss
    assert exported is not None and trained is not None
    fault = f"The export has a loss of {exported}, and the model that was trained had {trained}."
    _require(math.isclose(exported, trained, rel_tol=REORDERED), fault)
    if options["objective"] == "joint":
        _decodes_as_uncached(folder, schedule="tail")


def _decodes_as_uncached(source: Source, **options: Any) -> None:
    """Each greedy token must be the likeliest of one pass over the whole text, but for rounding."""
    model = load(source, "float32")
    length = min(_DECODED, model.config.longest_input)
    # A stop token may end an answer early, so one prompt is long by itself.
    prompts = [np.random.default_rng(0).integers(model.config.vocab_size, size=n).tolist() for n in (2, length // 2)]
    answers = generate(source, prompts, max_new_tokens=length // 2, generation_config=False, **options)
    texts = [answer.prompt_token_ids + answer.token_ids for answer in answers]
    token_ids = np.array([np.resize(text, length) for text in texts])
    logits = np.asarray(forward_logits(*nnx.split(model.without_origin()), token_ids))
    for prompt, text, row in zip(prompts, texts, logits, strict=True):
        for position in range(len(prompt), len(text)):
            gap = row[position - 1].max() - row[position - 1, text[position]]
            _require(gap <= REORDERED * np.abs(row).max(), f"At position {position}, the cache gives another token.")


def _random_checkpoint(config: Mapping[str, Any], folder: Path) -> Path:
    """Writes random weights and a tokenizer of letters. Norms and biases are random too, so ignoring one fails."""
    folder.mkdir()
    (folder / CONFIG).write_text(json.dumps({"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1, **config}))
    model = CheckpointMetadata.read(folder).build()
    rng = np.random.default_rng(0)
    if model.config.vocab_size < len(_TOKENS) or count_parameters(model) > _MAX_PARAMETERS:
        raise BlockzooError(
            f"The config must have a vocab_size of at least {len(_TOKENS)}, and at most {_MAX_PARAMETERS:,} "
            "parameters. Give it tiny sizes, such as a hidden_size of 32 and 2 layers."
        )
    means = [(tensor, getattr(tensor.variable, "init", None) == "ones") for tensor in describe(model)]
    shards.write_tensors({x.name: rng.normal(mean, 0.2, x.shape).astype("f") for x, mean in means}, folder)

    vocabulary = {token: index for index, token in enumerate(_TOKENS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token=_TOKENS[0]))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(list(_TOKENS[:3]))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "mask_token": "<mask>"}))
    return folder
