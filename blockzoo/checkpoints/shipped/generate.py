"""Block-diffusion decoding for `transformers`, which runs this in place of its own `generate`.

It needs `trust_remote_code=True`, and gives the tokens that blockzoo gives. Each pass fills in the confident slots of
the current block. Finished blocks stay in a KV cache, unless the model has recurrent layers.
"""

import inspect
from typing import Any

import torch
import transformers

# blockzoo sets these three when it exports a model.
OFFSET = 0  # the token at p is predicted at p - OFFSET
STOP_IDS: list[int] = []
WINDOWS: list[Any] = [None]  # the sliding window of each layer

_DEFAULTS = {
    "threshold": 0.99,  # a slot is kept once its token is this likely
    "max_new_tokens": None,
    "max_length": None,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "eos_token_id": STOP_IDS,
    "pad_token_id": None,
}
_NEUTRAL = dict.fromkeys(  # any other setting is off at 0
    [
        "num_beams",
        "num_beam_groups",
        "num_return_sequences",
        "length_penalty",
        "typical_p",
        "encoder_repetition_penalty",
    ],
    1,
)
_WITHOUT_EFFECT = {"use_cache", "bos_token_id", "token_type_ids", "custom_generate", "trust_remote_code"}


@torch.no_grad()
def generate(
    inputs: torch.Tensor | None = None,
    *,
    model: Any,
    input_ids: torch.Tensor | None = None,
    attention_mask: torch.Tensor | None = None,
    generation_config: Any = None,
    **given: Any,
) -> torch.Tensor:
    """The prompts [batch, length], each followed by its answer and by padding. Rows are decoded one at a time."""
    options = _checked((generation_config.to_diff_dict() if generation_config else {}), given)
    if not hasattr(model.config, "block_diffusion"):
        raise ValueError("This sampler is for a block-diffusion model that blockzoo exported, and this is another.")
    if (prompts := input_ids if inputs is None else inputs) is None:
        raise ValueError("Block diffusion needs a prompt. Pass input_ids.")
    if (count := options["max_new_tokens"]) is None:
        count = 256 if options["max_length"] is None else options["max_length"] - prompts.shape[1]
    if count < 1:
        raise ValueError("There is no room for an answer. Raise max_new_tokens or max_length.")
    stop_ids = torch.tensor(options["eos_token_id"], dtype=torch.long).reshape(-1).tolist()
    is_real = torch.ones_like(prompts).bool() if attention_mask is None else attention_mask.bool()
    decoder = _Decoder(model, stop_ids, options)
    answers = [decoder.answer(row[real], count) for row, real in zip(prompts, is_real, strict=True)]
    padding = next(iter(stop_ids), 0) if options["pad_token_id"] is None else options["pad_token_id"]
    return torch.cat([prompts, torch.nn.utils.rnn.pad_sequence(answers, True, padding)], dim=1)


def _checked(*sources: dict[str, Any]) -> dict[str, Any]:
    """All options, with later sources over earlier ones. One that would be ignored is refused."""
    options = {name: value for source in sources for name, value in source.items() if value is not None}
    for name in sorted(options.keys() - _DEFAULTS.keys() - _WITHOUT_EFFECT):
        is_neutral = isinstance(options[name], int | float) and options[name] == _NEUTRAL.get(name, 0)
        if not (
            is_neutral or name.startswith(("_", "transformers_", "assistant_", "num_assistant_", "target_lookbehind"))
        ):
            raise ValueError(f"Block diffusion does not take {name}. It takes {', '.join(_DEFAULTS)}.")
    return _DEFAULTS | options


class _Decoder:
    def __init__(self, model: Any, stop_ids: list[int], options: dict[str, Any]) -> None:
        settings = model.config.block_diffusion
        self.model = model
        # transformers cannot take a pass back out of a recurrent layer's state, so each pass then reads all tokens.
        layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
        self.is_recurrent = any(kind in ("linear_attention", "mamba", "conv") for kind in layer_types)
        self.size = settings["block_size"]
        self.mask_id = settings["mask_token_id"]
        self.threshold = options["threshold"]
        self.stop_ids = torch.tensor(stop_ids, dtype=torch.long, device=model.device)
        self.penalty = transformers.RepetitionPenaltyLogitsProcessor(float(options["repetition_penalty"]))
        self.warpers = None
        if options["do_sample"]:
            self.warpers = [transformers.TemperatureLogitsWarper(float(options["temperature"]))]
            self.warpers += [transformers.TopKLogitsWarper(options["top_k"])] if options["top_k"] else []
            self.warpers += [transformers.TopPLogitsWarper(options["top_p"])]

    def answer(self, prompt: torch.Tensor, count: int) -> torch.Tensor:
        if len(prompt) < max(OFFSET, 1):
            raise ValueError(f"The prompt has {len(prompt)} tokens, and this model needs {max(OFFSET, 1)}.")
        size = self.size
        end = len(prompt) + count
        tokens = torch.cat([prompt, prompt.new_full((count + 2 * size,), self.mask_id)])
        position = torch.arange(len(tokens), device=tokens.device)
        is_open = position >= len(prompt)
        cache = None if self.is_recurrent else transformers.DynamicCache()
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
            tokens[predicted[wanted]] = chosen[wanted]
            is_open[predicted[wanted]] = False
            end = min([end, *(predicted[wanted & torch.isin(chosen, self.stop_ids)] + 1).tolist()])
            cached = start + size * is_full
            if is_full or not (OFFSET or is_open[: start + size].any()):
                start += size
        return tokens[len(prompt) : end]

    def _run(self, tokens: torch.Tensor, cache: Any, first: int, end: int) -> torch.Tensor:
        """The last block's logits, from a pass over the tokens from `first` on, which replace those in the cache."""
        if cache is None:
            first = 0
        elif stale := cache.get_seq_length() - first:
            cache.crop(-stale)
        position = torch.arange(end, device=tokens.device)
        is_hidden = position // self.size > position[first:, None] // self.size
        distance = position[first:, None] - position
        lowest = torch.finfo(self.model.dtype).min
        masks = {
            size: (is_hidden | (distance >= (size or end))).to(self.model.dtype)[None, None] * lowest
            for size in set(WINDOWS)
        }
        mask = masks[WINDOWS[0]]
        if len(masks) > 1:
            kinds = self.model.config.get_text_config().layer_types
            mask = {kind: masks[size] for kind, size in zip(kinds, WINDOWS, strict=False)}
        name = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"  # older
        return self.model(
            tokens[None, first:end],
            attention_mask=mask,
            position_ids=position[None, first:],
            use_cache=cache is not None,
            logits_to_keep=self.size,
            **{name: cache},
        ).logits[0]

    def _choose(self, logits: torch.Tensor, seen: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A token for each slot, and its probability before temperature and truncation."""
        logits = logits.float()
        seen = seen.expand(len(logits), -1)
        logits[:, self.mask_id] = -torch.inf
        logits = self.penalty(seen, logits)
        if self.warpers:
            chosen = transformers.LogitsProcessorList(self.warpers)(seen, logits).softmax(-1).multinomial(1)
        else:
            chosen = logits.argmax(-1, keepdim=True)
        return chosen[:, 0], logits.softmax(-1).gather(1, chosen)[:, 0]
