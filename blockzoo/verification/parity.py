"""Run a model beside `transformers`, and find the module where the two first depart."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from blockzoo.checkpoints.load import load_weights
from blockzoo.checkpoints.metadata import CheckpointMetadata, Source
from blockzoo.checkpoints.tensors.reader import WeightReader
from blockzoo.contracts.slots import Slots
from blockzoo.errors import BlockzooError
from blockzoo.models.language_model import LanguageModel
from blockzoo.sharding.parameters import name_of
from blockzoo.verification.reference import Reference
from blockzoo.verification.trials import Outputs, Trial, trials

# Relative to a module's largest output. Rounding stays well below this, and a wrong formula well above.
_DEPARTURE = 1e-3
_ATTENTION_TILE = 512  # without `jit`, each pair of tiles is a round of Python


@dataclass(frozen=True, kw_only=True)
class Comparison:
    attention: str
    max_abs_error: float  # of the logits
    passed: bool
    first_departure: str | None
    errors: dict[str, float]  # by module, relative to its largest output


@dataclass(frozen=True)
class ParityReport:
    comparisons: list[Comparison]

    @property
    def passed(self) -> bool:
        return all(comparison.passed for comparison in self.comparisons)

    @property
    def max_abs_error(self) -> float:
        return max(comparison.max_abs_error for comparison in self.comparisons)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return "\n".join(
            f"{item.attention}: logits differ by at most {item.max_abs_error:.1e}: "
            + ("passed" if item.passed else f"FAILED, first departing at {item.first_departure}")
            for item in self.comparisons
        )


def parity(model: Source, *, revision: str | None = None, tolerance: float = 1e-3) -> ParityReport:
    """Compare the logits of a Hub id or a folder with those of `transformers`. `tolerance` is the largest error."""
    if not (isinstance(tolerance, Real) and float(tolerance) > 0):
        raise BlockzooError(f"tolerance cannot be {tolerance!r}. Give a number above 0.")
    metadata = CheckpointMetadata.read(model, revision)
    Reference.require()
    reader = WeightReader(metadata)
    return ParityReport(compare(load_weights(reader, "float32"), Reference(reader), tolerance))


def compare(model: LanguageModel, reference: Reference, tolerance: float) -> list[Comparison]:
    """One comparison under causal attention, and one under block-causal attention."""
    comparisons = []
    for trial in trials(CheckpointMetadata.of(model), reference.windows):
        ours, theirs = _outputs(model, trial), reference.outputs(trial)
        errors = dict(_relative_errors(ours, theirs))
        error = _largest(ours["logits"] - theirs["logits"])
        passed = error <= tolerance
        # A slight fault may stay under `_DEPARTURE`. Then the first module within a tenth of the worst one is named.
        threshold = min(_DEPARTURE, max(errors.values()) / 10)
        departure = None if passed else next(name for name, relative in errors.items() if relative >= threshold)
        comparisons.append(
            Comparison(
                attention=trial.attention, max_abs_error=error, passed=passed, first_departure=departure, errors=errors
            )
        )
    return comparisons


def _relative_errors(ours: Outputs, theirs: Outputs) -> Iterator[tuple[str, float]]:
    for name, expected in theirs.items():
        if name in ours and ours[name].shape == expected.shape:
            yield name, _largest(ours[name] - expected) / max(_largest(expected), 1e-30)


def _largest(values: np.ndarray) -> float:
    return float(np.nan_to_num(np.abs(values), nan=1e30).max())


def _outputs(model: LanguageModel, trial: Trial) -> Outputs:
    """Records each module's input and output. The model runs without `jit`, so that they can be recorded."""
    copy = model.with_backend(replace(model.backend, attention_tile=_ATTENTION_TILE))
    token_ids = trial.token_ids
    outputs: Outputs = {}
    for path, module in list(nnx.iter_modules(copy)):
        _record(module, model.config.tensor_name(name_of(path)), trial, outputs)
    slots = Slots.at(jnp.broadcast_to(jnp.arange(token_ids.shape[1]), token_ids.shape), trial.block_size)
    with jax.default_matmul_precision("highest"), jax.disable_jit():
        hidden = copy.run(jnp.asarray(token_ids), slots).hidden
        return outputs | {"logits": np.asarray(copy.logits(hidden[:, trial.positions]))}


def _record(module: Any, name: str, trial: Trial, outputs: Outputs) -> None:
    """NNX has no forward hooks, so the module of this throwaway copy gets a subclass that notes its output."""

    class Recording(type(module)):  # type: ignore[misc]
        def __call__(self, *arguments: Any, **keywords: Any) -> Any:
            result = super().__call__(*arguments, **keywords)
            output = result[0] if isinstance(result, tuple) else result
            outputs.update(trial.kept({f"the input of {name}": arguments[0], name: output}))
            return result

    object.__setattr__(module, "__class__", Recording)
