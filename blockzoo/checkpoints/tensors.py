"""The one description of a model's tensors, which drives import, validation and export.

It is the model itself: a variable's path is its name in the file.
"""

from dataclasses import dataclass

from flax import nnx

from blockzoo.models.decoder import LanguageModel

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Tensor:
    name: str
    variable: nnx.Variable

    @property
    def shape(self) -> tuple[int, ...]:
        return self.variable.shape


def describe(model: LanguageModel) -> list[Tensor]:
    nodes = nnx.iter_graph(model)
    return [Tensor(".".join(map(str, path)), node) for path, node in nodes if isinstance(node, nnx.Variable)]
