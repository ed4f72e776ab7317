"""Unmasking rules: which of a block's proposed tokens a pass commits.

A rule is a JAX function of one row. It gets the `logits` [s, v] of the slots that can be masked, the `tokens` [s] that
were drawn from them, which slots are still open [s], and a number. It gives [s], true for the slots to commit.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.contracts.settings import grid_of
from blockzoo.errors import BlockzooError
from blockzoo.generation.sampling.sampler import probability_of
from blockzoo.options.functions import find_function
from blockzoo.options.generation import SamplingOptions

Rule = Callable[[Array, Array, Array, Array], Array]

_STEEPNESS = 2  # of a soft threshold: at 0.5, it commits 84% of the tokens that have 0.7


def threshold(logits: Array, tokens: Array, is_open: Array, least: Array) -> Array:
    """The tokens that are at least this probable (Fast-dLLM)."""
    return probability_of(tokens, logits) >= least


def fixed_count(logits: Array, tokens: Array, is_open: Array, count: Array) -> Array:
    """The most probable tokens (LLaDA)."""
    return jnp.where(is_open, -probability_of(tokens, logits), jnp.inf).argsort().argsort() < count


def left_to_right(logits: Array, tokens: Array, is_open: Array, least: Array) -> Array:
    """The first open slot, and those after it up to the first one that is less probable than this."""
    is_doubted = is_open & (jnp.cumsum(is_open) > 1) & (probability_of(tokens, logits) < least)
    return jnp.cumsum(is_doubted) == 0


def margin(logits: Array, tokens: Array, is_open: Array, least: Array) -> Array:
    """The tokens whose probability leads that of every other by at least this much, and always the best lead."""
    probabilities = jax.nn.softmax(logits)
    is_drawn = jnp.arange(logits.shape[1]) == tokens[:, None]
    lead = probabilities.sum(1, where=is_drawn) - probabilities.max(1, where=~is_drawn, initial=0)
    return (lead >= least) | _best(lead, is_open)


def entropy_bound(logits: Array, tokens: Array, is_open: Array, bound: Array) -> Array:
    """The slots of lowest entropy, for as long as their entropies, less the largest, stay in the bound (EB-Sampler)."""
    entropy = jax.scipy.special.entr(jax.nn.softmax(logits)).sum(1)
    rank = jnp.where(is_open, entropy, jnp.inf).argsort().argsort()
    return jnp.sum(entropy * (rank < rank[:, None]), axis=1) <= bound


RULES: dict[str, Rule] = {
    rule.__name__: rule for rule in (threshold, fixed_count, left_to_right, margin, entropy_bound)
}


def committed(rule: Rule, logits: Array, tokens: Array, is_open: Array, number: Array) -> Array:
    """[b, s]: the open slots that the rule picks. If it picks none, the most probable, so that every answer ends."""

    def in_row(logits: Array, tokens: Array, is_open: Array, number: Array) -> Array:
        picked = is_open & rule(logits, tokens, is_open, number)
        return jnp.where(picked.any(), picked, is_open & _best(probability_of(tokens, logits), is_open))

    return jax.vmap(in_row)(logits, tokens, is_open, number)


def commit_log_odds(logprob: Array, least: Array | float) -> Array:
    """Under a soft threshold: the log-odds that a token of this log-probability is committed. They are 0 at `least`."""
    logprob = jnp.minimum(logprob, -1e-6)
    return _STEEPNESS * (logprob - jnp.log(-jnp.expm1(logprob)) - jax.scipy.special.logit(least))


def softly_committed(logits: Array, tokens: Array, is_open: Array, least: Array, key: Array, draw: Array) -> Array:
    """[b, s]: the most probable open slot, and each other one by chance, so that the choice has a gradient."""

    def in_row(logits: Array, tokens: Array, is_open: Array, least: Array, key: Array, draw: Array) -> Array:
        confidence = probability_of(tokens, logits)
        noise = jax.random.logistic(jax.random.fold_in(key, ~draw), tokens.shape)  # tokens are drawn with `draw` itself
        return is_open & (_best(confidence, is_open) | (noise < commit_log_odds(jnp.log(confidence), least)))

    return jax.vmap(in_row)(logits, tokens, is_open, least, key, draw)


def choose_rule(metadata: CheckpointMetadata, options: SamplingOptions) -> Rule:
    """The rule of --unmask. It is traced here, so that a fault in it shows before the weights load."""
    if (name := options.unmask) is None:
        return threshold
    if metadata.diffusion is None:
        raise BlockzooError(f"--unmask is for a block-diffusion model, and {metadata.source} is causal. Leave it out.")
    grid = grid_of(metadata.diffusion)
    slots = grid.block_size - grid.offset
    vocab_size = metadata.config.vocab_size
    rule = find_function(name, RULES, "--unmask")
    shapes = ((slots, vocab_size), jnp.float32), ((slots,), jnp.int32), ((slots,), bool), ((), jnp.float32)
    fix = "A rule is a JAX function (logits, tokens, is_open, threshold) that gives a boolean for each slot."
    try:
        picked = jax.eval_shape(rule, *(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    except Exception as error:  # a user's code may raise anything
        raise BlockzooError(f"--unmask {name} raised {type(error).__name__}: {error}\n{fix}") from error
    if (getattr(picked, "shape", None), getattr(picked, "dtype", None)) != ((slots,), bool):
        raise BlockzooError(f"--unmask {name} gave {picked} for {slots} slots. {fix}")
    return rule


def _best(scores: Array, is_open: Array) -> Array:
    return jnp.arange(len(scores)) == jnp.where(is_open, scores, -jnp.inf).argmax()
