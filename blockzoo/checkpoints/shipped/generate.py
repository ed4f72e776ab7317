"""Block-diffusion decoding for `transformers`, which runs this in place of its own `generate`.

It needs `trust_remote_code=True`, and gives the tokens that blockzoo gives. Each pass fills in the confident slots of
the current block. Finished blocks stay in a KV cache.
"""

import inspect
from typing import Any

import torch
import transformers

# blockzoo sets these two when it exports a model.
OFFSET = 0  # the token at p is predicted at p - OFFSET
STOP_IDS: list[int] = []

_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
_OPTIONS = (*_SAMPLING, "max_new_tokens", "max_length", "eos_token_id", "pad_token_id", "use_cache")


@torch.no_grad()
def generate(
    inputs: torch.Tensor | None = None,
    *,
    model: Any,
    input_ids: torch.Tensor | None = None,
    attention_mask: torch.Tensor | None = None,
    generation_config: Any = None,
    threshold: float = 0.9,
    **options: Any,
) -> torch.Tensor:
    """The prompts [batch, length], each followed by its answer and by padding. Rows are decoded one at a time.

    A slot is kept if its token has a probability of `threshold`. Decoding is greedy unless the call asks otherwise.
    """
    options = {name: value for name, value in options.items() if value is not None and name != "token_type_ids"}
    if unknown := sorted(options.keys() - _OPTIONS):
        raise ValueError(f"Block diffusion does not take {', '.join(unknown)}. It takes threshold, and {_OPTIONS}.")
    given = {name: getattr(generation_config, name, None) for name in _OPTIONS}
    options = {name: value for name, value in given.items() if value is not None} | options
    if (prompts := input_ids if inputs is None else inputs) is None:
        raise ValueError("Block diffusion needs a prompt. Pass input_ids.")
    count = options.get("max_new_tokens") or options.get("max_length", prompts.shape[1] + 256) - prompts.shape[1]
    stop_ids = torch.tensor(options.get("eos_token_id", STOP_IDS), dtype=torch.long).reshape(-1).tolist()
    is_real = torch.ones_like(prompts).bool() if attention_mask is None else attention_mask.bool()
    decoder = _Decoder(model, threshold, stop_ids, options)
    answers = [decoder.answer(row[real], count) for row, real in zip(prompts, is_real, strict=True)]
    padding = options.get("pad_token_id", next(iter(stop_ids), 0))
    return torch.cat([prompts, torch.nn.utils.rnn.pad_sequence(answers, True, padding)], dim=1)


class _Decoder:
    def __init__(self, model: Any, threshold: float, stop_ids: list[int], options: dict[str, Any]) -> None:
        settings = model.config.block_diffusion
        self.model, self.size, self.mask_id = model, settings["block_size"], settings["mask_token_id"]
        self.threshold, self.stop_ids = threshold, torch.tensor(stop_ids, dtype=torch.long, device=model.device)
        self.penalty = transformers.RepetitionPenaltyLogitsProcessor(float(options.get("repetition_penalty", 1)))
        self.warpers = None
        if options.get("do_sample"):
            self.warpers = [transformers.TemperatureLogitsWarper(float(options.get("temperature", 1)))]
            self.warpers += [transformers.TopKLogitsWarper(options["top_k"])] if options.get("top_k") else []
            self.warpers += [transformers.TopPLogitsWarper(options.get("top_p", 1.0))]

    def answer(self, prompt: torch.Tensor, count: int) -> torch.Tensor:
        if len(prompt) < max(OFFSET, 1):
            raise ValueError(f"The prompt has {len(prompt)} tokens, and this model needs {max(OFFSET, 1)}.")
        size, end = self.size, len(prompt) + count
        tokens = torch.cat([prompt, prompt.new_full((count + 2 * size,), self.mask_id)])
        position = torch.arange(len(tokens), device=tokens.device)
        is_open, cache = position >= len(prompt), transformers.DynamicCache()
        # Under a shifted contract, the prompt's last whole block predicts the first tokens of the next one.
        start = max(len(prompt) // size - bool(OFFSET), 0) * size
        cached = 0  # the tokens whose keys and values are final
        while is_open[:end].any():
            logits = self._run(tokens, cache, cached, start + size)
            predicted = position[start : start + size] + OFFSET
            wanted = is_open[predicted] & (predicted < start + size)
            is_full = not wanted.any()
            if is_full:  # its outputs give the seeds of the next block
                wanted = is_open[predicted]
            chosen, confidence = self._choose(logits, tokens[~is_open])
            if not is_full:
                best = confidence.masked_fill(~wanted, -1).argmax()
                wanted &= (confidence >= self.threshold) | (predicted == predicted[best])
            tokens[predicted[wanted]], is_open[predicted[wanted]] = chosen[wanted], False
            end = min([end, *(predicted[wanted & torch.isin(chosen, self.stop_ids)] + 1).tolist()])
            cached = start + size * is_full
            if is_full or not (OFFSET or is_open[: start + size].any()):
                start += size
        return tokens[len(prompt) : end]

    def _run(self, tokens: torch.Tensor, cache: Any, first: int, end: int) -> torch.Tensor:
        """The last block's logits, from a pass over the tokens from `first` on, which replace those in the cache."""
        if stale := cache.get_seq_length() - first:
            cache.crop(-stale)
        position = torch.arange(end, device=tokens.device)
        is_hidden = position // self.size > position[first:, None] // self.size
        mask = is_hidden.to(self.model.dtype) * torch.finfo(self.model.dtype).min
        name = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"  # older
        return self.model(
            tokens[None, first:end],
            attention_mask=mask[None, None],
            position_ids=position[None, first:],
            use_cache=True,
            logits_to_keep=self.size,
            **{name: cache},
        ).logits[0]

    def _choose(self, logits: torch.Tensor, seen: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A token for each slot, and its probability before temperature and truncation."""
        logits, seen = logits.float(), seen.expand(len(logits), -1)
        logits[:, self.mask_id] = -torch.inf
        logits = self.penalty(seen, logits)
        if self.warpers:
            chosen = transformers.LogitsProcessorList(self.warpers)(seen, logits).softmax(-1).multinomial(1)
        else:
            chosen = logits.argmax(-1, keepdim=True)
        return chosen[:, 0], logits.softmax(-1).gather(1, chosen)[:, 0]
