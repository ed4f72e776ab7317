"""Does a model keep its contract? This is judged by its behaviour alone, so it works for any architecture."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import jax

from blockzoo.checkpoints.diffusion import DEFAULT_BLOCK_SIZE, open_checkpoint
from blockzoo.checkpoints.load import for_inference
from blockzoo.checkpoints.metadata import CheckpointMetadata, Source
from blockzoo.contracts.registry import get_contract
from blockzoo.contracts.settings import DiffusionSettings
from blockzoo.models.base import Model
from blockzoo.models.language_model import LanguageModel
from blockzoo.options.keywords import Keywords, given
from blockzoo.options.model import DiffusionOptions
from blockzoo.verification.probe import Probe
from blockzoo.verification.properties import CACHE_PROPERTIES, PROPERTIES, WINDOW
from blockzoo.verification.self_draft import self_draft_errors


@dataclass(frozen=True, kw_only=True)
class Finding:
    contract: str  # or "causal", or "joint"
    name: str
    passed: bool
    error: float  # relative to the largest logit
    fault: str | None


@dataclass(frozen=True)
class CheckReport:
    findings: list[Finding]

    @property
    def passed(self) -> bool:
        return all(finding.passed for finding in self.findings)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        faults = [f"{item.contract}, {item.name}: {item.fault}" for item in self.findings if not item.passed]
        return "\n".join(faults) or f"All {len(self.findings)} checks passed."


def check(model: Model | Source, *, revision: str | None = None, **options: Any) -> CheckReport:
    """Check a diffusion model under its contract, or a causal one as it is and under each contract that it declares.

    A joint model's drafting is checked too. The options `contract`, `block_size`, `mask_token_id` and `context` choose
    other settings. The model is not changed.
    """
    asked = Keywords(options, DiffusionOptions)[DiffusionOptions]
    metadata = CheckpointMetadata.of(model, revision)
    if metadata.third_party:
        metadata = open_checkpoint(model, asked, revision)
    variants = [metadata.with_diffusion(settings).diffusion for settings in _variants(metadata, given(asked))]
    loaded = for_inference(model, metadata, mesh=None, default_axis=None)
    loaded = loaded.with_backend(dataclasses.replace(loaded.backend, compute_dtype="float32"))
    findings: list[Finding] = []
    with jax.default_matmul_precision("highest"):
        for settings in variants:
            findings += _findings(loaded.with_diffusion(settings))
        if metadata.self_draft and not given(asked) and isinstance(loaded, LanguageModel):
            findings += (_finding("joint", *result) for result in self_draft_errors(loaded, metadata.self_draft))
    return CheckReport(findings)


def _variants(metadata: CheckpointMetadata, asked: dict[str, Any]) -> Iterator[DiffusionSettings | None]:
    if metadata.diffusion:
        yield dataclasses.replace(metadata.diffusion, **asked)
        return
    if not asked:
        yield None
    for name in [asked["contract"]] if "contract" in asked else metadata.architecture.contracts:
        size = max(DEFAULT_BLOCK_SIZE, 2 * get_contract(name).seeds)
        # Any id can stand for the mask here: no property depends on what it has learned.
        yield DiffusionSettings(**{"contract": name, "block_size": size, "mask_token_id": 0, **asked})


def _findings(model: Model) -> Iterator[Finding]:
    settings = model.diffusion
    probe = as_sampled = Probe(model)
    if settings and settings.context != "clean":
        as_sampled = Probe(model.with_diffusion(dataclasses.replace(settings, context="clean")))
    properties = list(PROPERTIES)
    if isinstance(model, LanguageModel):
        properties += [*CACHE_PROPERTIES, *[WINDOW] * any(model.model.windows)]
    for name, fault, tolerance, measure, needs_clean_context in properties:
        error = measure(as_sampled if needs_clean_context else probe)
        yield _finding(settings.contract if settings else "causal", name, fault, tolerance, error)


def _finding(contract: str, name: str, fault: str, tolerance: float, error: float) -> Finding:
    passed = error <= tolerance
    return Finding(contract=contract, name=name, passed=passed, error=error, fault=None if passed else fault)
