"""Count a model's calls as they happen, inside compiled loops too."""

import jax

from blockzoo.models.language_model import LanguageModel

_calls = []


class _Counted(LanguageModel):
    """One class for all tests, since another class would be traced and compiled again."""

    def run(self, *arguments):
        jax.debug.callback(lambda: _calls.append(1))
        return super().run(*arguments)


def count_calls(model):
    """A list that starts empty, and grows by one with each call of the model."""
    object.__setattr__(model, "__class__", _Counted)
    jax.effects_barrier()
    _calls.clear()
    return _calls
