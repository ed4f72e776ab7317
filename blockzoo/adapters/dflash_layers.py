"""What DSpark and DFlash 2 add to a DFlash head, so that a draft can depend on the one before it.

Shapes: b rows, n blocks in a row, s slots of a block, d hidden size, r rank, t taps, g groups of features.
"""

from collections.abc import Callable

import jax.numpy as jnp
from einops import rearrange, repeat
from flax import nnx
from jax import Array

from blockzoo.layers.attention import View
from blockzoo.layers.base import parameter
from blockzoo.layers.linear import Embedding, Linear
from blockzoo.layers.mlp import GatedMLP
from blockzoo.layers.stack import DecoderLayer
from blockzoo.models.qwen3 import Qwen3Attention, Qwen3Config


class MarkovHead(nnx.Module):
    """DSpark's low-rank bias on the logits, from the token before."""

    def __init__(self, vocab_size: int, draft_vocab_size: int, rank: int) -> None:
        self.markov_w1 = Embedding(vocab_size, rank)
        self.markov_w2 = Linear(rank, draft_vocab_size)


class ConfidenceHead(nnx.Module):
    """DSpark's estimate of whether a draft is accepted, given that those before it are."""

    def __init__(self, inputs: int) -> None:
        self.proj = Linear(inputs, 1, bias=True)

    def __call__(self, features: Array) -> Array:
        """The logit of that chance."""
        return self.proj(features.astype(jnp.float32))[..., 0]


class CandidateSelector(nnx.Module):
    """DFlash 2's second score for a slot's likeliest tokens: `query` times a candidate's `successor_codebook` row."""

    def __init__(self, vocab_size: int, hidden_size: int, rank: int) -> None:
        self.predecessor_codebook = Embedding(vocab_size, rank)
        self.successor_codebook = Embedding(vocab_size, rank)
        self.hidden_projection = Linear(hidden_size, rank)

    def query(self, hidden: Array, previous: Array) -> Array:
        """[..., r], from a slot's output [..., d] and the token before its draft [...]."""
        return self.hidden_projection(hidden) * self.predecessor_codebook(previous).astype(hidden.dtype)


class BlockConvolution(nnx.Module):
    """Causal convolutions along each block, one before a sublayer and one after it.

    A tap's coefficient is a weight for each feature, plus a term for each group that depends on the slot's input.
    """

    def __init__(self, size: int, block_size: int, taps: int, group_size: int) -> None:
        self.block_size = block_size
        self.base_kernel = parameter(2, taps, size)
        self.kernel_projection = Linear(size, 2 * taps * size // group_size)

    def around(self, sublayer: Callable[[Array], Array], x: Array) -> Array:
        _, taps, size = self.base_kernel.shape
        by_group = rearrange(self.kernel_projection(x), "b l (side t g) -> b l side t g", side=2, t=taps)
        by_feature = repeat(by_group, "... g -> ... (g features)", features=size // by_group.shape[-1])
        kernels = self.base_kernel[...].astype(x.dtype) + by_feature
        return self._convolved(sublayer(self._convolved(x, kernels[:, :, 0])), kernels[:, :, 1])

    def _convolved(self, x: Array, kernel: Array) -> Array:
        """x [b, n * s, d] by each slot's own kernel [b, n * s, t, d]. Before its first slot, a block has zeros."""
        taps = kernel.shape[2]
        blocks = rearrange(x, "b (n s) d -> b n s d", s=self.block_size)
        padded = jnp.pad(blocks, [(0, 0), (0, 0), (taps - 1, 0), (0, 0)])
        total = kernel[:, :, 0] * x
        for back in range(1, taps):
            total += kernel[:, :, back] * padded[:, :, taps - 1 - back : -back].reshape(x.shape)
        return total


class ConvolvedLayer(DecoderLayer):
    """A layer of DFlash 2: Qwen3's, with convolutions around its attention and its MLP."""

    def __init__(self, config: Qwen3Config, block_size: int, taps: int, group_size: int) -> None:
        size = config.hidden_size
        super().__init__(config, self_attn=Qwen3Attention(config), mlp=GatedMLP(size, config.intermediate_size))
        self.attention_conv = BlockConvolution(size, block_size, taps, group_size)
        self.mlp_conv = BlockConvolution(size, block_size, taps, group_size)

    def __call__(self, x: Array, view: View) -> tuple[Array, None]:
        x += self.attention_conv.around(lambda y: self.self_attn(y, view), self.input_layernorm(x))
        return x + self.mlp_conv.around(self.mlp, self.post_attention_layernorm(x)), None
