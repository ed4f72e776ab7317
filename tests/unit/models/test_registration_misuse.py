import pytest
import tiny

import blockzoo
from blockzoo import BlockzooError
from blockzoo.models.llama3 import LlamaConfig, llama_layer

pytestmark = pytest.mark.usefixtures("own_registries")


@pytest.mark.parametrize("wrong", [{"config": dict}, {"layer": None}, {"contracts": None}, {"contracts": tiny.SHIFTED}])
def test_a_wrong_argument_of_an_architecture_is_named(wrong):
    arguments = {"config": LlamaConfig, "layer": llama_layer, "contracts": [tiny.SHIFTED]} | wrong
    with pytest.raises(BlockzooError, match=next(iter(wrong))):
        blockzoo.register_architecture("own", class_name="Own", default_contract=tiny.SHIFTED, **arguments)


@pytest.mark.parametrize("wrong", [{"name": None}, {"offset": "2"}, {"seeds": None}, {"architectures": "llama"}])
def test_a_wrong_argument_of_a_contract_is_named(wrong):
    with pytest.raises(BlockzooError, match=next(iter(wrong))):
        blockzoo.register_contract(**{"name": "own/own", "offset": 2, "seeds": 2} | wrong)
