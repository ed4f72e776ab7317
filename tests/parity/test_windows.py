"""`parity` and `check` on plug-in ports of Mistral, whose attention has a sliding window."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest
import tiny
from oracle import needs_torch, transformers

import blockzoo
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.layers.attention import join_heads
from blockzoo.models import DecoderConfig, DecoderLayer, GatedMLP, GroupedQueryAttention
from blockzoo.verification.reference import _windows_in_use
from blockzoo.verification.trials import trials

pytestmark = [needs_torch, pytest.mark.usefixtures("own_registries")]


@dataclass(frozen=True, kw_only=True)
class MistralConfig(DecoderConfig):
    sliding_window: int


class WindowedAttention(GroupedQueryAttention):
    def __init__(self, config, window):
        super().__init__(config, qkv_bias=False, output_bias=False)
        self.window = window

    def __call__(self, x, view):
        query, key, value = self.heads(x)
        position = view.queries.position
        states = view.remember(self.rope(key, position), value)
        key, value = (jnp.repeat(state, query.shape[1] // key.shape[1], axis=1) for state in states)
        visible = view.queries.sees(view.keys) & (position[:, :, None] - view.keys.position[:, None] < self.window)
        scores = self.rope(query, position) @ key.mT * self.head_size**-0.5
        return self.o_proj(join_heads(jax.nn.softmax(jnp.where(visible[:, None], scores, -jnp.inf)) @ value))


PORTS = {
    "correct": lambda config: WindowedAttention(config, config.sliding_window),
    "off by one": lambda config: WindowedAttention(config, config.sliding_window + 1),
    "no window": lambda config: GroupedQueryAttention(config, qkv_bias=False, output_bias=False),
}


class DeclaringConfig(MistralConfig):
    def window_of(self, index):
        return self.sliding_window


def register(port, config=MistralConfig):
    def layer(config, index):
        mlp = GatedMLP(config.hidden_size, config.intermediate_size)
        return DecoderLayer(config, self_attn=PORTS[port](config), mlp=mlp)

    contracts = {"contracts": [tiny.SHIFTED], "default_contract": tiny.SHIFTED}
    blockzoo.register_architecture("mistral", class_name="M", config=config, layer=layer, **contracts)


@pytest.mark.parametrize(
    ("port", "window"), [("correct", 7), ("correct", 70), ("off by one", 70), ("no window", 7), ("no window", 70)]
)
def test_only_a_port_that_keeps_the_window_passes(llama, tmp_path, cli, port, window):
    register(port)
    result = cli(
        "parity", model=tiny.edited(llama, tmp_path / "m", model_type="mistral", sliding_window=window), json=True
    )
    causal, block_causal = result.records[0]["comparisons"]
    assert block_causal["passed"]
    expected = (0, None) if port == "correct" else (1, "the input of model.layers.0.self_attn.o_proj")
    assert (result.status, causal["first_departure"]) == expected


@pytest.mark.parametrize(
    ("port", "config", "faults"),
    [("correct", MistralConfig, []), ("no window", DeclaringConfig, []), ("off by one", DeclaringConfig, ["window"])],
)
def test_check_understands_windows(llama, tmp_path, port, config, faults):
    """The shared attention applies a declared window by itself."""
    register(port, config)
    folder = tiny.edited(llama, tmp_path / "m", model_type="mistral", sliding_window=3)
    assert [item.name for item in blockzoo.check(folder, contract=tiny.SHIFTED).findings if not item.passed] == faults


def test_the_conformance_suite_says_where_a_port_fails():
    register("no window")
    with pytest.raises(AssertionError, match=r"fails in parity: causal: .* FAILED, first departing at .*o_proj"):
        blockzoo.assert_conformance(tiny.config_of("mistral"))


@pytest.mark.parametrize(
    ("model_type", "settings", "windows"),
    [
        ("mistral", {}, [4096]),
        ("mistral", {"sliding_window": None}, []),
        ("llama", {"sliding_window": 9}, []),
        ("qwen2", {"sliding_window": 9, "max_window_layers": 0}, []),
        ("qwen2", {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 99}, []),
        ("qwen2", {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 1}, [9]),
        ("llama4_text", {"attention_chunk_size": 11}, [11]),
    ],
)
def test_only_windows_in_use_count(model_type, settings, windows):
    assert _windows_in_use(transformers.AutoConfig.for_model(model_type, **settings)) == windows


def test_a_long_input_is_compared_at_few_positions(llama):
    metadata = CheckpointMetadata.read(llama).with_config(max_position_embeddings=2**16)
    causal, _ = trials(metadata, [512, 4096, 2**16])  # the last one is never reached
    length = causal.token_ids.shape[1]
    assert 4096 < length < 5000 and len(causal.positions) < 200 and {0, 512, 4096, length - 1} <= {*causal.positions}
    with pytest.raises(blockzoo.BlockzooError, match="window of 32,768 tokens, and its limit is 8,192"):
        trials(metadata, [2**15])
