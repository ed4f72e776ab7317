"""A family that is written against the released layers, with an attention module of its own."""

import json
import shutil
from dataclasses import dataclass

import pytest
import released
from flax import nnx
from released import FIXTURES

import blockzoo
from blockzoo.models import DecoderConfig, DecoderLayer, GatedMLP, Linear, attend, parameter

RESULTS = json.loads((FIXTURES / "results.json").read_text())


@dataclass(frozen=True, kw_only=True)
class OwnConfig(DecoderConfig):
    num_experts: int  # which transformers 5 saves as num_local_experts


class OwnProjection(nnx.Module):
    def __init__(self, size):
        self.weight = parameter(size, size)

    def __call__(self, x):
        return x @ self.weight[...].T


class OwnAttention(nnx.Module):
    def __init__(self, config):
        self.rope, size = config.rope, config.hidden_size
        self.q_proj, self.k_proj, self.v_proj = Linear(size, size), Linear(size, 8), Linear(size, 8)
        self.o_proj = OwnProjection(size)

    def __call__(self, x, view):
        query, key, value = (
            linear(x).reshape(*x.shape[:2], -1, 8).swapaxes(1, 2) for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        key, value = view.remember(self.rope(key, view.queries.position), value)
        mixed = attend(self.rope(query, view.queries.position), key, value, view, 8**-0.5)
        return self.o_proj(mixed.swapaxes(1, 2).reshape(x.shape))


def own_layer(config, index):
    mlp = GatedMLP(config.hidden_size, config.intermediate_size)
    return DecoderLayer(config, self_attn=OwnAttention(config), mlp=mlp)


@pytest.mark.usefixtures("own_registries")
def test_it_decodes_as_the_built_in_family_did(tmp_path):
    contract = "shifted/seed_and_mask"
    blockzoo.register_architecture(
        "own", class_name="Own", config=OwnConfig, layer=own_layer, contracts=[contract], default_contract=contract
    )
    config = shutil.copytree(FIXTURES / "export", tmp_path / "own") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "own", "num_local_experts": 5}))
    assert blockzoo.load(config.parent).config.num_experts == 5
    assert released.answers(config.parent, threshold=0.5) == RESULTS["export"]["answers"]
