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
    architectures: list[str]  # which cannot be hashed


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


@dataclass(frozen=True, kw_only=True)
class ConfigWithList(DecoderConfig):
    architectures: list[str]


def own_layer(config, index):
    mlp = GatedMLP(config.hidden_size, config.intermediate_size)
    return DecoderLayer(config, self_attn=OwnAttention(config), mlp=mlp)


def own_checkpoint(config_class, folder):
    contract = "shifted/seed_and_mask"
    blockzoo.register_architecture(
        "own", class_name="Own", config=config_class, layer=own_layer, contracts=[contract], default_contract=contract
    )
    config = shutil.copytree(FIXTURES / "export", folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "own", "num_local_experts": 5}))
    return folder


@pytest.mark.usefixtures("own_registries")
def test_it_trains_with_a_list_in_its_config(tmp_path):
    options = {"max_steps": 1, "batch_size": 1, "row_length": 96}
    own, built_in = (
        blockzoo.train(model, released.CHATS, tmp_path / f"{model.name}-run", **options).metrics[0]["loss"]
        for model in (own_checkpoint(ConfigWithList, tmp_path / "own"), FIXTURES / "export")
    )
    assert own == pytest.approx(built_in, rel=1e-4)


@pytest.mark.usefixtures("own_registries")
def test_it_decodes_as_the_built_in_family_did(tmp_path):
    folder = own_checkpoint(OwnConfig, tmp_path / "own")
    assert blockzoo.load(folder).config.num_experts == 5
    assert released.answers(folder, threshold=0.5) == RESULTS["export"]["answers"]
