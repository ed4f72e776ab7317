import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from flax import nnx

import blockzoo
from blockzoo.integrations.linen import from_linen, to_linen


class LinenQwen(nn.Module):
    """The tiny Qwen2 again, written apart from the library, on the tensors of its files."""

    is_causal: bool = False

    def __call__(self, token_ids, positions, visible):
        return self.hidden(token_ids, positions, visible) @ self.variables["params"]["model.embed_tokens.weight"].T

    def hidden(self, token_ids, positions, visible):
        tensors = self.variables["params"]
        visible = jnp.tri(token_ids.shape[1], dtype=bool)[None] if self.is_causal else visible
        turn = jnp.exp(1j * positions[:, :, None, None] / 10_000 ** (np.arange(4) / 4))

        def norm(x, name):
            return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-3) * tensors[f"model.{name}.weight"]

        def dense(x, name):
            return x @ tensors[f"model.{name}_proj.weight"].T + tensors.get(f"model.{name}_proj.bias", 0)

        def rotated(x):
            pairs = (x[..., :4] + 1j * x[..., 4:]) * turn
            return jnp.concatenate([pairs.real, pairs.imag], axis=-1)

        x = tensors["model.embed_tokens.weight"][token_ids]
        for layer in ("layers.0", "layers.1"):
            h = norm(x, f"{layer}.input_layernorm")
            q, k, v = (dense(h, f"{layer}.self_attn.{name}").reshape(*x.shape[:2], -1, 8) for name in "qkv")
            mixed = jax.nn.dot_product_attention(rotated(q), rotated(k), v, mask=visible[:, None])
            x += dense(mixed.reshape(x.shape), f"{layer}.self_attn.o")
            h = norm(x, f"{layer}.post_attention_layernorm")
            x += dense(nn.silu(dense(h, f"{layer}.mlp.gate")) * dense(h, f"{layer}.mlp.up"), f"{layer}.mlp.down")
        return norm(x, "norm")


class WithHead(LinenQwen):
    def __call__(self, *inputs):
        return self.hidden(*inputs)

    def unembedding(self):
        return self.variables["params"]["model.embed_tokens.weight"]


@pytest.fixture
def model(checkpoint):
    return blockzoo.to_block_diffusion(blockzoo.load(checkpoint("qwen2")))


def mean(pair):
    return pair[0] / pair[1]


@pytest.mark.parametrize("module", [LinenQwen(), WithHead()])
def test_linen_equals_nnx(model, module):
    batch = next(blockzoo.batches(model, tiny.CHATS, batch_size=2))
    ours, variables = to_linen(model)
    expected = jax.jit(jax.value_and_grad(lambda v: mean(ours.apply(v, batch, method="loss"))))(variables)
    found = jax.jit(jax.value_and_grad(lambda v: mean(blockzoo.loss(from_linen(module, v, like=model), batch))))(
        variables
    )
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5, rtol=1e-4), found, expected)
    assert float(expected[0]) == pytest.approx(float(mean(nnx.jit(blockzoo.loss)(model, batch))), abs=1e-6)
    wrapped = from_linen(module, variables, like=model)
    assert blockzoo.evaluate(wrapped, tiny.CHATS).loss == pytest.approx(
        blockzoo.evaluate(model, tiny.CHATS).loss, abs=1e-5
    )


def test_check_tells_a_sound_linen_model_from_a_plain_causal_one(model):
    variables = to_linen(model)[1]
    assert blockzoo.check(from_linen(LinenQwen(), variables, like=model))
    assert "a scored token changes its own prediction" in repr(
        blockzoo.check(from_linen(LinenQwen(True), variables, like=model))
    )


def test_a_linen_model_is_not_quantized_in_silence(model):
    with pytest.raises(blockzoo.BlockzooError, match="--quantize rounds"):
        blockzoo.evaluate(from_linen(LinenQwen(), to_linen(model)[1], like=model), tiny.CHATS, quantize="int8")


def test_our_models_work_inside_a_linen_module(checkpoint):
    model = blockzoo.load(checkpoint("deepseek"))
    inner, variables = to_linen(model)

    class Doubled(nn.Module):
        backbone: nn.Module

        def __call__(self, token_ids):
            return 2 * self.backbone(token_ids)

    nested = {collection: {"backbone": arrays} for collection, arrays in variables.items()}
    ids = tiny.token_ids(2, 9)
    np.testing.assert_allclose(Doubled(inner).apply(nested, ids), 2 * model(ids), atol=1e-5)
    assert list(variables["state"]) == ["model.layers.1.mlp.gate.e_score_correction_bias"]
