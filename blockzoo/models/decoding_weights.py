"""Which type each weight has while a model decodes, and which kernels read it."""

from collections import defaultdict
from collections.abc import Callable, Set
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.sharding import Mesh

from blockzoo.errors import BlockzooError
from blockzoo.layers.base import LowPrecisionParam
from blockzoo.layers.linear import AbsorbedLinear, Embedding, Matrix
from blockzoo.layers.moe import Experts
from blockzoo.models.base import Model
from blockzoo.models.language_model import LanguageModel
from blockzoo.ops.backend import Backend
from blockzoo.ops.cpu.native import NativeKernels
from blockzoo.ops.int4 import to_int4
from blockzoo.ops.quantized import QuantizedWeight, Stored, to_int8
from blockzoo.options.types import Quantization
from blockzoo.sharding.mesh import mesh_of
from blockzoo.sharding.parameters import named_variables

M = TypeVar("M", bound=Model)

_ROUNDINGS: dict[Quantization, Callable[[Array, NativeKernels | None], QuantizedWeight]] = {
    "int8": lambda weight, _: to_int8(weight),
    "int4": to_int4,
}


class WeightRef(NamedTuple):
    """A weight, and where a model keeps it. A family may tie it to several layers."""

    name: str
    variable: nnx.Variable
    places: list[tuple[nnx.Module, str]]  # each layer, and the name of its attribute

    def replace_by(self, variable: nnx.Variable) -> None:
        for layer, attribute in self.places:
            setattr(layer, attribute, variable)

    def store_narrow(self, weight: Stored) -> None:
        self.replace_by(LowPrecisionParam(weight, **self.variable.get_metadata()))

    def store_rounded(self, weight: Array, quantize: Quantization, backend: Backend, mesh: Mesh | None) -> None:
        """Tables of tokens keep 8 bits, since their errors reach the logits undamped."""
        is_table = self.name.endswith("lm_head.weight") or any(isinstance(x, Embedding) for x, _ in self.places)
        kernels = None if mesh else backend.native_kernels()  # those run on one device
        self.store_narrow(jax.block_until_ready(_ROUNDINGS["int8" if is_table else quantize](weight, kernels)))


def read_by_kernels(model: Model) -> dict[str, WeightRef]:
    """By name, the weights that only the matmul kernel reads, and which can therefore be narrow."""
    places = defaultdict(list)
    for _, layer in nnx.iter_modules(model):
        for attribute, value in vars(layer).items():
            places[id(value)].append((layer, attribute))
    return {
        name: WeightRef(name, variable, places[id(variable)])
        for name, variable in named_variables(model).items()
        if any(
            isinstance(layer, Matrix | Experts) and attribute in layer.narrow_weights
            for layer, attribute in places[id(variable)]
        )
    }


def staying_in_bfloat16(model: LanguageModel, bfloat16_names: Set[str], mesh: Mesh | None) -> dict[str, WeightRef]:
    """The named bfloat16 weights that the backend's kernels can decode from without a cast."""
    refs = {name: ref for name, ref in read_by_kernels(model).items() if name in bfloat16_names}
    if not refs or mesh is not None or not model.backend.reads_bfloat16():
        return {}
    if model.backend.native_kernels():
        return refs
    # XLA would cast all experts to read one.
    return {name: ref for name, ref in refs.items() if len(ref.variable.shape) == 2}


def quantized(model: M, quantize: Quantization, mesh: Mesh | None = None) -> M:
    """A copy of the model with its matrices rounded. Norms, biases, routers and adapters stay as they are.

    `mesh` is for a model that is only traced, and so shows none.
    """
    mesh = mesh or mesh_of(model)
    model = nnx.clone(model)
    if not (refs := read_by_kernels(model)):
        raise BlockzooError("--quantize rounds the layers of blockzoo's own models, and this has none. Leave it out.")
    for ref in refs.values():
        ref.store_rounded(ref.variable[...], quantize, model.backend, mesh)
    use_quantized_kernels(model, mesh)
    return model


def use_quantized_kernels(model: Model, mesh: Mesh | None) -> None:
    """Switches to the kernels that read quantized weights. They round their inputs too, if drafts then stay exact.

    Rounding would magnify a difference in the last bit. A ring, a recurrent state and absorbed attention each sum in
    an order that depends on the pass, so such a model keeps its inputs.
    """
    if mesh is not None or not isinstance(model, LanguageModel):
        return
    is_paged = all(kind.is_pooled for kind in model.model.cache_kinds)
    absorbs = any(isinstance(layer, AbsorbedLinear) for _, layer in nnx.iter_modules(model))
    model.set_backend(model.backend.for_quantized_weights(rounds_inputs=is_paged and not absorbs))


def for_decoding(model: LanguageModel) -> LanguageModel:
    """A copy in which no pass has to cast a weight: each is in the compute type, or a kernel reads it narrow."""
    mesh = mesh_of(model)
    model = model.without_origin()
    variables = named_variables(model, nnx.Not(LowPrecisionParam))
    staying = staying_in_bfloat16(model, {name for name, x in variables.items() if x.dtype == jnp.bfloat16}, mesh)
    for name, variable in variables.items():
        if name in staying:
            staying[name].store_narrow(variable[...])
        elif jnp.issubdtype(variable.dtype, jnp.floating):
            variable.set_value(variable[...].astype(jnp.promote_types(variable.dtype, model.backend.compute_dtype)))
    if mesh is None:
        model.set_backend(model.backend.for_decoding())
    return model
