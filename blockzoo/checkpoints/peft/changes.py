"""What an adapter's tensors do to each of a model's tensors, so that they can be merged one at a time."""

import logging
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from blockzoo.checkpoints.multimodal import TOWER_TENSOR
from blockzoo.checkpoints.peft.files import ADAPTER_CONFIG, PREFIX, StoredAdapter
from blockzoo.checkpoints.tensors import formats as weight_formats
from blockzoo.checkpoints.tensors.description import EMBEDDING, OUTPUT_MATRIX
from blockzoo.checkpoints.tensors.shards import StoredTensor
from blockzoo.errors import BlockzooError, some
from blockzoo.models.config import DecoderConfig

log = logging.getLogger(__name__)

_ROLES = {
    ".lora_A.weight": "down",
    ".lora_B.weight": "up",
    ".lora_embedding_A": "up",  # an embedding's two factors are stored transposed
    ".lora_embedding_B": "down",
    ".token_adapter.trainable_tokens_delta": "rows",  # whole rows, in spite of the name
}
_WRAPPERS = re.compile(r"\.(token_adapter|base_layer|original_module|modules_to_save)(?=\.)")


class Entry(NamedTuple):
    """One tensor in an adapter's file."""

    module: str  # as the file names it
    role: str  # one of `_ROLES`; "copy" for a module's own weight; "base" for one that is loaded into the base
    stored: StoredTensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape[::-1] if self._is_transposed else self.stored.shape

    def read(self) -> np.ndarray:
        values = self.stored.read().astype(np.float32)
        return values.T if self._is_transposed else values

    def equals(self, other: "Entry") -> bool:
        return self.stored is other.stored or np.array_equal(self.read(), other.read())

    @property
    def _is_transposed(self) -> bool:
        return ".lora_embedding_" in self.stored.name


@dataclass(frozen=True)
class Change:
    """A change to one tensor, which is replaced by `whole`, and then gets a low-rank term or some new rows."""

    length: int  # of the first axis afterwards, which differs if the vocabulary was resized
    whole: Entry | None = None
    factors: tuple[Entry, ...] = ()  # down and up
    scale: float = 1.0
    rows: Entry | None = None
    tokens: tuple[int, ...] = ()

    @property
    def entries(self) -> list[Entry]:
        return [entry for entry in (self.whole, *self.factors, self.rows) if entry]

    def apply(self, values: np.ndarray) -> np.ndarray:
        """The changed values in float32, since a narrower type would round most of a small update away."""
        if self.whole:
            merged = self.whole.read()
        else:
            merged = np.zeros((self.length, *values.shape[1:]), np.float32)
            merged[: len(values)] = values[: self.length]
        if self.factors:
            down, up = self.scaled_factors()
            merged += up @ down
        if self.rows:
            merged[list(self.tokens)] = self.rows.read()
        return merged

    def scaled_factors(self) -> tuple[np.ndarray, np.ndarray]:
        down, up = self.factors
        return down.read(), up.read() * np.float32(self.scale)

    def equals(self, other: "Change") -> bool:
        mine, theirs = ((x.scale, x.tokens, len(x.factors), len(x.entries)) for x in (self, other))
        return mine == theirs and all(map(Entry.equals, self.entries, other.entries))


def vocab_size_with(adapter: StoredAdapter, base: DecoderConfig) -> int:
    """The vocabulary size with the adapter, from its embeddings and trained tokens. PEFT does not record a resize."""
    tables = (base.tensor_name(EMBEDDING), base.tensor_name(OUTPUT_MATRIX))
    tokens = [base.vocab_size - 1]
    for name, entry in _entries(adapter, base):
        if name in tables and entry.role in ("copy", "base") and len(entry.shape) == 2:
            return entry.shape[0]
        if name in tables and entry.role == "rows":
            tokens += adapter.settings.tokens_of(entry.module, is_embedding=name == tables[0])
    return max(tokens) + 1


class AdapterChanges:
    """All changes of one adapter. The constructor checks each name, shape and type against the base and the config.

    `shapes` has the base's tensors, with the output matrix even if it `is_tied`. `linear` names its linear layers.
    """

    def __init__(
        self,
        adapter: StoredAdapter,
        base: DecoderConfig,
        shapes: Mapping[str, tuple[int, ...]],
        linear: list[str],
        *,
        is_tied: bool,
    ) -> None:
        self._adapter = adapter
        self._settings = adapter.settings
        self._base = base
        self._tables = embedding, output = base.tensor_name(EMBEDDING), base.tensor_name(OUTPUT_MATRIX)
        self._problems: dict[str, list[str]] = defaultdict(list)
        self._size = vocab_size_with(adapter, base)
        self._shapes = {**shapes, **dict.fromkeys(self._tables, (self._size, base.hidden_size))}
        self._found = self._sorted_entries()
        self._share_between_tables(is_tied=is_tied)
        self.by_name = {name: self._change(name) for name in self._shapes if self._found[name] or self._resizes(name)}
        self._find_missing(linear)
        if lines := [f"\n  {kind} ({len(names)}): {some(names)}" for kind, names in self._problems.items()]:
            raise BlockzooError(
                f"The tensors of the adapter {adapter.source} do not fit its base and its {ADAPTER_CONFIG}."
                f"{''.join(lines)}\nCheck that it was trained on this base, and that its files belong together."
            )
        unchanged = Change(self._size)
        self.is_tied = is_tied and self.by_name.get(embedding, unchanged).equals(self.by_name.get(output, unchanged))

    def _sorted_entries(self) -> dict[str, dict[str, Entry]]:
        """The adapter's tensors, by the name of the model's tensor and then by role."""
        found: dict[str, dict[str, Entry]] = defaultdict(dict)
        unused = self._base.unused_tensors
        skipped = []
        for name, entry in _entries(self._adapter, self._base, self._shapes):
            if name.startswith(unused.prefixes) or self._base.is_untrained(name) or TOWER_TENSOR.match(name):
                skipped.append(name)
            elif name not in self._shapes:
                self._problems["Matching nothing in the base"].append(entry.stored.name)
            elif entry.stored.stored_type not in weight_formats.PLAIN_TYPES:
                self._problems["Not a float type"].append(f"{entry.stored.name} is {entry.stored.stored_type}")
            elif not found[name].setdefault(entry.role, entry).equals(entry):
                self._problems["Stored twice, with other values"].append(entry.stored.name)
        if skipped:
            log.warning(
                "Skipped the adapter's %d tensors for parts that blockzoo does not run, such as %s. An export has "
                "those parts as the base does, if at all.",
                *(len(skipped), skipped[0]),
            )
        if not found and not self._problems:
            raise BlockzooError(
                f"The adapter {self._adapter.source} changes no tensor of the language model. Use its base."
            )
        return found

    def _share_between_tables(self, *, is_tied: bool) -> None:
        """Tied tables share their base weight and their trained rows. A copy or a low-rank term is one table's own."""
        embedding, output = (self._found[name] for name in self._tables)
        if is_tied and (shared := output.get("base") or embedding.get("base")):
            embedding["base"] = output["base"] = shared
        if self._base.tie_word_embeddings and "rows" in embedding:  # here peft goes by the config alone
            output.setdefault("rows", embedding["rows"])
        if is_tied and self._settings.ensure_weight_tying:
            output.update({role: entry for role, entry in embedding.items() if role in ("copy", "down", "up")})

    def _resizes(self, name: str) -> bool:
        return name in self._tables and self._size != self._base.vocab_size

    def _change(self, name: str) -> Change:
        found = self._found[name]
        shape = self._shapes[name]
        change = Change(shape[0], found.get("copy") or found.get("base"))
        if change.whole:
            self._check_shape(change.whole, shape)
        if factor := found.get("down") or found.get("up"):
            if len(shape) != 2 or not self._settings.targets(factor.module):
                self._problems["Not among the config's targets"].append(factor.module)
            elif not ("down" in found and "up" in found):
                self._problems["Missing one of its two factors"].append(factor.module)
            else:
                rank = self._settings.rank_of(factor.module)
                scale = self._settings.scale_of(factor.module)
                self._check_shape(found["down"], (rank, shape[1]))
                self._check_shape(found["up"], (shape[0], rank))
                change = replace(change, factors=(found["down"], found["up"]), scale=scale)
        if rows := found.get("rows"):
            change = replace(change, rows=rows, tokens=self._tokens(name))
            self._check_shape(rows, (len(change.tokens), *shape[1:]))
            if factor or "copy" in found or name not in self._tables or max(change.tokens, default=0) >= shape[0]:
                self._problems["With trainable_token_indices that it cannot take"].append(name)
        if name in self._tables and not change.whole:
            given = {token for token in change.tokens if token >= self._base.vocab_size}
            if len(given) < self._size - self._base.vocab_size:
                self._problems["Resized, and stored without its new rows"].append(name)
        return change

    def _tokens(self, name: str) -> tuple[int, ...]:
        """The tokens whose rows are trained. A tied output matrix has those of the embedding, unless it has its own."""
        for table in (name, self._tables[0]):
            rows = self._found[table].get("rows")
            if rows and (tokens := self._settings.tokens_of(rows.module, is_embedding=table == self._tables[0])):
                return tuple(tokens)
        return ()

    def _check_shape(self, entry: Entry, shape: tuple[int, ...]) -> None:
        if entry.shape != shape:
            self._problems["Misshapen"].append(f"{entry.stored.name} is {list(entry.shape)}, not {list(shape)}")

    def _find_missing(self, linear: list[str]) -> None:
        """Notes the modules that the config names and the file lacks. peft would leave them untrained."""
        # A multimodal model keeps its layers under another name, and the config's patterns are written for that.
        modules = (entry.module for entries in self._found.values() for entry in entries.values())
        stack = next((module.partition("layers.")[0] for module in modules if "layers." in module), "model.")
        settings = self._settings
        adaptable = {*linear, *self._tables}
        for name in self._shapes:
            module = re.sub(r"^model\.", stack, name.rpartition(".")[0])
            found = self._found[name]
            is_target = name in adaptable and settings.names_targets and settings.targets(module)
            has_rows = name in self._tables and settings.tokens_of(module, is_embedding=name == self._tables[0])
            if (
                (is_target and not found.keys() & {"down", "up"})
                or (settings.saves(module) and "copy" not in found)
                or (has_rows and "rows" not in found)
            ):
                self._problems["Named by the config, and missing"].append(module)


def _entries(adapter: StoredAdapter, base: DecoderConfig, known: Container[str] = ()) -> Iterator[tuple[str, Entry]]:
    """Each stored tensor, with the name of the one that it acts on. Fused experts are split unless they are `known`."""
    for tensor in adapter.tensors:
        key = tensor.name.removeprefix(PREFIX)
        if suffix := next(filter(key.endswith, _ROLES), None):
            module = key.removesuffix(suffix)
            yield base.tensor_name(f"{module}.weight"), Entry(module, _ROLES[suffix], tensor)
            continue
        role = "copy" if adapter.settings.saves(key) and ".original_module." not in key else "base"
        name = _WRAPPERS.sub("", key)
        whole = replace(tensor, name=name)
        for part in [whole] if base.tensor_name(name) in known else weight_formats.unfused(whole):
            yield base.tensor_name(part.name), Entry(name.rpartition(".")[0], role, part)
