"""A tree holds a drafter's likeliest paths."""

import itertools
from dataclasses import dataclass

import jax
import numpy as np
import pytest
import scipy.special
from hypothesis import given
from hypothesis import strategies as st

from blockzoo.generation.decoders.base import Sequences
from blockzoo.generation.drafters.proposal import Children, Proposal
from blockzoo.generation.drafters.tree import grow_tree
from blockzoo.generation.sampling.sampler import SamplingParams, top_k
from blockzoo.options.generation import SamplingOptions

VOCAB, DEPTH, SIZE, ROOT = 4, 3, 9, 2


@dataclass(frozen=True, kw_only=True)
class Bigrams(Proposal):
    bias: jax.Array

    def children(self, slot, parents):
        return Children(self.logits[:, slot, None] + self.bias[parents], None)


@jax.jit
def grown(logits, bias):
    start = np.array([1])
    sequences = Sequences(np.array([[0, ROOT, 0, 0, 0, 0]]), None, start, None, start, None, None)
    params = SamplingParams.of([SamplingOptions()], [0])._replace(temperature=None, repetition_penalty=None)
    return grow_tree(Bigrams(VOCAB, logits[None], bias=bias), SIZE, sequences, params, looks_up_prompt=False)


def paths_of(tree):
    tokens, parents, is_draft = (field[0].tolist() for field in tree)
    paths = [()]
    for token, parent in zip(tokens[1:], parents[1:], strict=True):
        paths.append((*paths[parent], token))
    return list(itertools.compress(paths, is_draft))


@given(st.integers(0, 999))
def test_it_has_the_likeliest_paths_that_a_search_of_all_finds(seed):
    logits, bias = np.random.default_rng(seed).normal(0, 2, (2, VOCAB, VOCAB)).astype("f")

    def score(path):
        steps = enumerate(zip((ROOT, *path), path, strict=False))
        return sum(scipy.special.log_softmax(logits[slot] + bias[before])[token] for slot, (before, token) in steps)

    every = [path for depth in range(DEPTH) for path in itertools.product(range(VOCAB), repeat=depth + 1)]
    assert set(paths_of(grown(logits[:DEPTH], bias))) == set(sorted(every, key=score)[-SIZE:])


def test_tokens_that_are_ruled_out_and_scores_that_are_no_numbers_give_no_drafts():
    logits = np.where(np.eye(DEPTH, VOCAB), 0, -np.inf).astype("f")
    bias = np.zeros((VOCAB, VOCAB), "f")
    assert paths_of(grown(logits, bias)) == [(0,), (0, 1), (0, 1, 2)]
    assert paths_of(grown(logits * np.nan, bias)) == []


@pytest.mark.parametrize("size", [5, 300, 5000])
def test_top_k_in_groups_equals_a_sort(size):
    logits = np.random.default_rng(0).normal(size=(2, 3, size)).astype("f")
    values, indices = jax.jit(top_k, static_argnums=1)(logits, 5)
    np.testing.assert_array_equal(indices, np.argsort(-logits)[..., :5])
    np.testing.assert_array_equal(values, -np.sort(-logits)[..., :5])
