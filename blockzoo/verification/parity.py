"""Run a model beside `transformers`, and find the module where the two first depart."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from blockzoo.checkpoints.diffusion import DEFAULT_BLOCK_SIZE
from blockzoo.checkpoints.load import load_weights
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.checkpoints.weight_reader import WeightReader
from blockzoo.contracts.slots import Slots
from blockzoo.models.language_model import LanguageModel
from blockzoo.sharding.parameters import name_of
from blockzoo.verification.reference import Reference

Outputs = dict[str, np.ndarray]  # each module's input and output, in the order in which the modules finish

_TEXT = "A block-diffusion model writes several tokens in one pass, and 12 + 30 = 42. Größe, 咖啡, café au lait.\n"
_LENGTH = 48
# Relative to a module's largest output. Rounding stays well below this, and a wrong formula well above.
_DEPARTURE = 1e-3


@dataclass(frozen=True, kw_only=True)
class Comparison:
    attention: str
    max_abs_error: float  # of the logits
    passed: bool
    first_departure: str | None
    errors: dict[str, float]  # by module, relative to its largest output


def parity(metadata: CheckpointMetadata, tolerance: float) -> list[Comparison]:
    Reference.require()
    reader = WeightReader(metadata)
    return compare(load_weights(reader, "float32"), Reference(reader), tolerance)


def compare(model: LanguageModel, reference: Reference, tolerance: float) -> list[Comparison]:
    """One comparison under causal attention, and one under block-causal attention."""
    token_ids = _token_ids(CheckpointMetadata.of(model))
    block_size = max(model.grid.block_size if model.diffusion else DEFAULT_BLOCK_SIZE, 2)
    comparisons = []
    for attention, size in (("causal", 1), ("block-causal", block_size)):
        ours, theirs = _outputs(model, token_ids, size), reference.outputs(token_ids, size)
        errors = dict(_relative_errors(ours, theirs))
        error = _largest(ours["logits"] - theirs["logits"])
        passed = error <= tolerance
        # A slight fault may stay under `_DEPARTURE`. Then the first module within a tenth of the worst one is named.
        threshold = min(_DEPARTURE, max(errors.values()) / 10)
        departure = None if passed else next(name for name, relative in errors.items() if relative >= threshold)
        comparisons.append(
            Comparison(
                attention=attention, max_abs_error=error, passed=passed, first_departure=departure, errors=errors
            )
        )
    return comparisons


def _token_ids(metadata: CheckpointMetadata) -> np.ndarray:
    """[2, length]: real text if there is a tokenizer, since random tokens amplify a trained model's rounding."""
    if metadata.has_tokenizer:
        return np.resize(metadata.tokenizer.encode(_TEXT * 4, add_special_tokens=True), (2, _LENGTH))
    return np.random.default_rng(0).integers(metadata.config.vocab_size, size=(2, _LENGTH))


def _relative_errors(ours: Outputs, theirs: Outputs) -> Iterator[tuple[str, float]]:
    for name, expected in theirs.items():
        # Outputs that are split into heads are laid out differently, and show in their parent anyway.
        if name in ours and expected.ndim == 3 and ours[name].shape == expected.shape:
            yield name, _largest(ours[name] - expected) / max(_largest(expected), 1e-30)


def _largest(values: np.ndarray) -> float:
    return float(np.nan_to_num(np.abs(values), nan=1e30).max())


def _outputs(model: LanguageModel, token_ids: np.ndarray, block_size: int) -> Outputs:
    """Each module's input and output. The model runs without `jit`, so that they can be recorded."""
    copy = nnx.clone(model)
    outputs: dict[str, jax.Array] = {}
    for path, module in list(nnx.iter_modules(copy)):
        _record(module, name_of(path), outputs)
    slots = Slots.at(jnp.broadcast_to(jnp.arange(token_ids.shape[1]), token_ids.shape), block_size)
    with jax.default_matmul_precision("highest"), jax.disable_jit():
        outputs["logits"] = copy.logits(copy.run(jnp.asarray(token_ids), slots).hidden)
    return {name: np.asarray(output) for name, output in outputs.items()}


def _record(module: Any, name: str, outputs: dict[str, jax.Array]) -> None:
    """NNX has no forward hooks, so the module of this throwaway copy gets a subclass that notes its output."""

    class Recording(type(module)):  # type: ignore[misc]
        def __call__(self, *arguments: Any, **keywords: Any) -> Any:
            result = super().__call__(*arguments, **keywords)
            outputs[f"the input of {name}"] = arguments[0]
            outputs[name] = result[0] if isinstance(result, tuple) else result
            return result

    object.__setattr__(module, "__class__", Recording)
