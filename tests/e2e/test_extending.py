"""Architectures and contracts from outside the package."""

import sys
from dataclasses import dataclass

import pytest
import tiny
from oracle import Oracle
from steps import step_program

import blockzoo
from blockzoo.contracts import registry as contracts
from blockzoo.models import DecoderConfig, DecoderLayer, GatedMLP, GroupedQueryAttention, registry
from blockzoo.objectives.causal import CausalLM
from blockzoo.plugins import load_plugins

pytestmark = pytest.mark.usefixtures("own_registries")


@pytest.mark.parametrize("case", ["llama", "qwen3", "deepseek"])
def test_the_causal_step_is_the_same_text_whichever_contracts_are_registered(checkpoint, case):
    def lowered():
        class Unseen(CausalLM):
            """With an objective that it has seen, jit would not trace the step again."""

        return step_program(blockzoo.load(checkpoint(case)), (2, 32), Unseen()).lower().as_text()

    before = lowered()
    blockzoo.register_contract("far/wide", offset=3, seeds=3, architectures=[tiny.CASES[case][0]])
    assert lowered() == before
    contracts._CONTRACTS.clear()
    assert lowered() == before


def test_a_contract_with_two_seeds_is_evaluated_and_sampled_rightly(llama, checkpoint):
    blockzoo.register_contract("two_back/two_seeds", offset=2, seeds=2, architectures=["llama"])
    with pytest.raises(blockzoo.BlockzooError, match="does not declare"):
        blockzoo.to_block_diffusion(blockzoo.load(checkpoint("qwen2")), contract="two_back/two_seeds")
    model = blockzoo.to_block_diffusion(blockzoo.load(llama), contract="two_back/two_seeds", block_size=5)
    reference, ids = Oracle(llama, 5, 2), tiny.encoded_chat(tiny.CHATS[1])[0]
    result = blockzoo.evaluate(model, tiny.CHATS[1:2], scope="all", exact=True)
    assert result.loss == pytest.approx(reference.bound(ids, 0) / (len(ids) - 2), abs=1e-4)
    prompts = [ids[:length] for length in range(2, 8)]
    answers = blockzoo.generate(model, prompts, max_new_tokens=9)
    assert [answer.token_ids for answer in answers] == [reference.generate(prompt, 9) for prompt in prompts]


def test_a_users_registration_replaces_a_built_in_family(checkpoint, tmp_path):
    """This is the program of the first release's guide."""

    @dataclass(frozen=True, kw_only=True)
    class MistralConfig(DecoderConfig):
        sliding_window: None

    def layer(config, index):
        attention = GroupedQueryAttention(config, qkv_bias=False, output_bias=False)
        return DecoderLayer(config, self_attn=attention, mlp=GatedMLP(config.hidden_size, config.intermediate_size))

    contracts = {"contracts": list(tiny.CONTRACTS), "default_contract": tiny.SHIFTED}
    blockzoo.register_architecture(
        "mistral", class_name="MistralForCausalLM", config=MistralConfig, layer=layer, **contracts
    )
    model = blockzoo.load(tiny.edited(checkpoint("mistral"), tmp_path / "mine", sliding_window=None))
    assert type(model.config) is MistralConfig and blockzoo.check(model, contract=tiny.SHIFTED).passed
    with pytest.raises(blockzoo.BlockzooError, match="sliding_window"):
        blockzoo.load(checkpoint("mistral"))


def test_a_contract_may_be_registered_after_the_model_is_loaded(llama):
    model = blockzoo.load(llama)
    blockzoo.register_contract("late/comer", offset=2, seeds=2, architectures=["llama"])
    assert blockzoo.to_block_diffusion(model, contract="late/comer").grid == (4, 2)


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Make a module with this code an installed plug-in, which is not imported yet."""

    def install(code):
        (tmp_path / "plug.py").write_text(f"import blockzoo\n{code}")
        (tmp_path / "plug-1.dist-info").mkdir()
        (tmp_path / "plug-1.dist-info/METADATA").write_text("Name: plug\nVersion: 1\n")
        (tmp_path / "plug-1.dist-info/entry_points.txt").write_text("[blockzoo.plugins]\nplug = plug\n")
        monkeypatch.syspath_prepend(tmp_path)
        load_plugins.cache_clear()

    yield install
    sys.modules.pop("plug", None)


PLUGIN = """
from blockzoo.models.llama3 import LlamaConfig, llama_layer
blockzoo.register_contract("a/b", offset=2, seeds=2, architectures=["llama"])
blockzoo.register_architecture(
    "mine", class_name="X", config=LlamaConfig, layer=llama_layer, contracts=["a/b"], default_contract="a/b"
)
"""


def test_commands_load_installed_plugins(llama, cli, install_plugin):
    install_plugin(PLUGIN)
    assert cli("inspect", model=llama, json=True).records[0]["contracts"] == [*tiny.CONTRACTS, "a/b"]


def test_a_plugins_contract_is_known_before_any_checkpoint_is_read(install_plugin):
    install_plugin(PLUGIN)
    assert contracts.get_contract("a/b").offset == 2


def test_a_plugins_family_is_known_before_any_checkpoint_is_read(install_plugin):
    install_plugin(PLUGIN)
    blockzoo.register_contract("c/d", offset=3, seeds=3, architectures=["mine"])
    assert registry.get_architecture("mine").contracts == ("a/b", "c/d")
