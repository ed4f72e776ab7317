"""A contract pairs a logit alignment with a canvas policy."""

from dataclasses import dataclass

from blockzoo.errors import BlockzooError, suggestion
from blockzoo.plugins import load_plugins


@dataclass(frozen=True)
class Alignment:
    """The token at position p is read from the output at p - offset."""

    name: str
    offset: int


@dataclass(frozen=True)
class CanvasPolicy:
    """The first `seeds` slots of a block are never corrupted."""

    name: str
    seeds: int


@dataclass(frozen=True)
class Contract:
    alignment: Alignment
    canvas: CanvasPolicy

    def __post_init__(self) -> None:
        offset, seeds = self.alignment.offset, self.canvas.seeds
        if offset < 0:
            raise BlockzooError(f"Contract {self.name!r} has the read offset {offset}. Use 0 or more.")
        # With fewer seeds, a masked token would be read from outside its canvas. With more, a seed would see itself.
        if offset != seeds:
            raise BlockzooError(
                f"Contract {self.name!r} is a crossed pair: its read offset ({offset}) must equal its count of "
                f"seeds ({seeds}). Valid contracts: {', '.join(_CONTRACTS)}."
            )

    @property
    def name(self) -> str:
        return f"{self.alignment.name}/{self.canvas.name}"


_CONTRACTS: dict[str, Contract] = {}


def add_contract(contract: Contract) -> Contract:
    for known in _CONTRACTS.values():
        shares_a_name = known.alignment.name == contract.alignment.name or known.canvas.name == contract.canvas.name
        if shares_a_name and known.alignment.offset != contract.alignment.offset:
            raise BlockzooError(
                f"Contract {contract.name!r} gives a name of {known.name!r} another meaning. Rename it."
            )
    return _CONTRACTS.setdefault(contract.name, contract)


def get_contract(name: str) -> Contract:
    if name not in _CONTRACTS:
        load_plugins()
    if name in _CONTRACTS:
        return _CONTRACTS[name]
    alignment_name, _, canvas_name = name.partition("/")
    alignments = {known.alignment.name: known.alignment for known in _CONTRACTS.values()}
    canvases = {known.canvas.name: known.canvas for known in _CONTRACTS.values()}
    if alignment_name in alignments and canvas_name in canvases:
        Contract(alignments[alignment_name], canvases[canvas_name])  # says why a crossed pair cannot work
    raise BlockzooError(f"Unknown contract {name!r}. {suggestion(name, _CONTRACTS)}")


SHIFTED = add_contract(Contract(Alignment("shifted", 1), CanvasPolicy("seed_and_mask", 1))).name
SAME_POSITION = add_contract(Contract(Alignment("same_position", 0), CanvasPolicy("all_masked", 0))).name
