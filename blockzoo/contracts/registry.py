"""A contract pairs a logit alignment with a canvas policy."""

from dataclasses import dataclass

from blockzoo.errors import BlockzooError, suggestion
from blockzoo.plugins import load_plugins


@dataclass(frozen=True)
class Contract:
    alignment: str
    canvas_policy: str
    offset: int  # of the alignment: the token at position p is read from the output at p - offset
    seeds: int  # of the canvas policy: this many slots at the start of a block are never corrupted

    def __post_init__(self) -> None:
        if self.offset < 0:
            raise BlockzooError(f"Contract {self.name!r} has the read offset {self.offset}. Use 0 or more.")
        # With fewer seeds, a masked token would be read from outside its canvas. With more, a seed would see itself.
        if self.offset != self.seeds:
            raise BlockzooError(
                f"Contract {self.name!r} is a crossed pair: its read offset ({self.offset}) must equal its count of "
                f"seeds ({self.seeds}). Valid contracts: {', '.join(_CONTRACTS)}."
            )

    @property
    def name(self) -> str:
        return f"{self.alignment}/{self.canvas_policy}"


_CONTRACTS: dict[str, Contract] = {}


def add_contract(contract: Contract) -> Contract:
    for known in _CONTRACTS.values():
        shares_a_name = known.alignment == contract.alignment or known.canvas_policy == contract.canvas_policy
        if shares_a_name and known.offset != contract.offset:
            raise BlockzooError(
                f"Contract {contract.name!r} gives a name of {known.name!r} another meaning. Rename it."
            )
    return _CONTRACTS.setdefault(contract.name, contract)


def get_contract(name: str) -> Contract:
    if name not in _CONTRACTS:
        load_plugins()
    if name in _CONTRACTS:
        return _CONTRACTS[name]
    alignment, _, policy = name.partition("/")
    offsets = {known.alignment: known.offset for known in _CONTRACTS.values()}
    seeds = {known.canvas_policy: known.seeds for known in _CONTRACTS.values()}
    if alignment in offsets and policy in seeds:
        Contract(alignment, policy, offsets[alignment], seeds[policy])  # says why a crossed pair cannot work
    raise BlockzooError(f"Unknown contract {name!r}. {suggestion(name, _CONTRACTS)}")


SHIFTED = add_contract(Contract("shifted", "seed_and_mask", offset=1, seeds=1)).name
SAME_POSITION = add_contract(Contract("same_position", "all_masked", offset=0, seeds=0)).name
