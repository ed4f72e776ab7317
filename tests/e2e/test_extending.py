"""Architectures and contracts from outside the package."""

import pytest
import tiny
from oracle import Oracle

import blockzoo
from blockzoo.contracts import registry as contracts
from blockzoo.models import registry
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import TRAINING_GROUPS
from blockzoo.training.step import StepProgram

pytestmark = pytest.mark.usefixtures("own_registries")


@pytest.mark.parametrize("case", ["llama", "qwen3", "deepseek"])
def test_the_causal_step_is_the_same_text_whichever_contracts_are_registered(checkpoint, case):
    def lowered():
        return (
            StepProgram(blockzoo.load(checkpoint(case)), Keywords({}, *TRAINING_GROUPS), None, (2, 32))
            .lower()
            .as_text()
        )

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


def test_commands_load_installed_plugins(llama, tmp_path, cli, monkeypatch):
    (tmp_path / "plug.py").write_text(
        "import blockzoo\nblockzoo.register_contract('a/b', offset=2, seeds=2, architectures=['llama'])"
    )
    (tmp_path / "plug-1.dist-info").mkdir()
    (tmp_path / "plug-1.dist-info/METADATA").write_text("Name: plug\nVersion: 1\n")
    (tmp_path / "plug-1.dist-info/entry_points.txt").write_text("[blockzoo.plugins]\nplug = plug\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry.load_plugins.cache_clear()
    assert cli("inspect", model=llama, json=True).records[0]["contracts"] == [*tiny.CONTRACTS, "a/b"]
