"""The model `blockzoo` for lm-evaluation-harness. Importing this registers it. It needs the extra `eval`."""

from importlib.util import find_spec

from blockzoo.errors import BlockzooError

if find_spec("lm_eval") is None:
    raise BlockzooError('This needs lm-eval, which is not installed. In the checkout: pip install ".[eval]"')

from blockzoo.integrations.lm_eval.model import BlockzooLM

__all__ = ["BlockzooLM"]
