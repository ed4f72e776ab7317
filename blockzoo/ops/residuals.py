"""What an accelerator's forward pass keeps for the backward pass: the results of products, and nothing else.

Left alone, JAX also keeps each weight's bfloat16 copy and the float32 steps of every norm. Those take half of a step's
working memory, and are cheap to compute again.
"""

from jax import Array, checkpoint_policies
from jax.ad_checkpoint import checkpoint_name

_NAME = "kept"

PRODUCTS_ONLY = checkpoint_policies.save_from_both_policies(
    checkpoint_policies.dots_with_no_batch_dims_saveable, checkpoint_policies.save_only_these_names(_NAME)
)


def kept(result: Array) -> Array:
    """Marks a kernel's result as a product, since JAX cannot tell."""
    return checkpoint_name(result, _NAME)
