"""Models of each kind, and what a trace says that a model saw, spelled out for the oracle."""

import tiny

import blockzoo

KINDS = {"causal": (1, 1), tiny.SHIFTED: (4, 1), tiny.SAME_POSITION: (4, 0)}  # block size and offset


def with_many_stops(folder, copy):
    """A copy whose random answers often end early, with tokens committed past their end."""
    tiny.edit_json(tiny.edited(folder, copy) / "generation_config.json", eos_token_id=list(range(10, 40)))
    return copy


def model_of(folder, kind):
    model = blockzoo.load(folder)
    return model if kind == "causal" else blockzoo.to_block_diffusion(model, contract=kind)


def logits_in_pass(oracle, answer, index, when):
    """The oracle's logits for the answer's token at `index`, given what the passes before `when` had committed."""
    start, trace = len(answer.prompt_token_ids), answer.trace
    commits = [*zip(range(len(answer.token_ids)), answer.token_ids, trace.passes, strict=True), *trace.overrun]
    known = dict(enumerate(answer.prompt_token_ids)) | {start + at: token for at, token, own in commits if own < when}
    position = start + index
    first = position - position % oracle.size
    length = first if position % oracle.size < oracle.offset else first + oracle.size
    assert all(at in known for at in range(first))
    return oracle.logits([known.get(at, tiny.MASK) for at in range(length)])[position - oracle.offset]


def sampled_logprobs(oracle, logits, temperature=1.0):
    logits = logits / temperature
    if oracle.size > 1:
        logits[tiny.MASK] = -1e9
    return logits.log_softmax(-1)


def slow_logprobs(oracle, answer):
    return [
        sampled_logprobs(oracle, logits_in_pass(oracle, answer, index, when), answer.trace.temperature)[token]
        for index, (token, when) in enumerate(zip(answer.token_ids, answer.trace.passes, strict=True))
    ]
