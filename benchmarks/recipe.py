"""The baseline: block diffusion as it is usually trained in PyTorch, on a stock `transformers` model.

Examples of similar length are padded into a batch. A noisy copy of the whole batch stands beside the clean one, under a
dense mask, and every slot gets logits. The objective and the optimizer are blockzoo's own, so only the cost differs.
"""

import numpy as np
import torch
import transformers
from measuring import BLOCK_SIZE, MASK_ID, read_chats

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def load(name):
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    return model, transformers.AutoTokenizer.from_pretrained(name)


def read_examples(file, tokenizer, length):
    """Each is (ids, the spans of its answers). Text is cut into pieces of `length`, and longer chats are left out."""
    if file.suffix != ".jsonl":
        ids = tokenizer(file.read_text(encoding="utf-8"), verbose=False).input_ids
        return [(ids[at : at + length], [(0, length)]) for at in range(0, len(ids) - length + 1, length)]

    def encoded(messages, **options):
        return tokenizer.apply_chat_template(messages, return_dict=True, **options)["input_ids"]

    examples = []
    for chat in read_chats(file):
        ids = encoded(chat)
        turns = [turn for turn, message in enumerate(chat) if turn and message["role"] == "assistant"]
        starts = [len(encoded(chat[:turn], add_generation_prompt=True)) for turn in turns]
        spans = [(start, ids.index(tokenizer.eos_token_id, start) + 1) for start in starts]
        if spans and spans[-1][1] <= length:
            examples.append((ids[: spans[-1][1]], spans))
    return examples


def grouped_by_length(examples, size):
    ordered = sorted(examples, key=lambda example: len(example[0]))
    return [ordered[at : at + size] for at in range(0, len(ordered), size)]


class Trainer:
    def __init__(self, model):
        self.model = model.train()
        with torch.no_grad():
            table = model.get_input_embeddings().weight
            table[MASK_ID] = table.mean(0)
        groups = [
            {"params": [x for x in model.parameters() if x.ndim > 1], "weight_decay": 0.01},
            {"params": [x for x in model.parameters() if x.ndim == 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True)

    def step(self, examples, rate, autocasts=False):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocasts):
            mean = loss(self.model, *corrupted(examples))
        mean.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return mean.item()


def loss(model, clean, noisy, targets):
    """All are [rows, length]. A target of -100 is not scored."""
    rows, length = clean.shape
    position = torch.arange(length, device=DEVICE)
    # The row is the clean stream and then the noisy one.
    block, is_noisy = (position // BLOCK_SIZE).repeat(2), torch.arange(2 * length, device=DEVICE) >= length
    sees_history = ~is_noisy & (block < block[:, None])
    sees_own_block = (is_noisy == is_noisy[:, None]) & (block == block[:, None])
    logits = model(
        input_ids=torch.hstack([clean, noisy]),
        position_ids=position.repeat(2).expand(rows, -1),
        attention_mask=(sees_history | sees_own_block).expand(1, 1, -1, -1),
        use_cache=False,
    ).logits
    source = position - 1 + length * (position % BLOCK_SIZE > 0)  # a seed is read from the clean stream
    return torch.nn.functional.cross_entropy(
        logits.index_select(1, source % (2 * length)).flatten(0, 1), targets.flatten()
    )


def corrupted(examples):
    length = -(-max(len(ids) for ids, _ in examples) // BLOCK_SIZE) * BLOCK_SIZE
    clean = torch.tensor([ids + ids[-1:] * (length - len(ids)) for ids, _ in examples])
    filled, in_answer = clean.clone(), torch.zeros_like(clean, dtype=torch.bool)
    for row, (ids, spans) in enumerate(examples):
        for start, end in spans:
            edge = end + -end % BLOCK_SIZE
            filled[row, end:edge], in_answer[row, max(start, 1) : edge] = ids[end - 1], True
    is_seed = torch.arange(length) % BLOCK_SIZE == 0
    luck = torch.rand(clean.shape).masked_fill(~in_answer | is_seed, 2).view(len(clean), -1, BLOCK_SIZE)
    rate = torch.maximum(torch.rand(*luck.shape[:2], 1), luck.amin(-1, keepdim=True))  # at least one mask a block
    masked = (luck <= rate.clamp(max=1)).view_as(clean)
    targets = filled.masked_fill(~(masked | in_answer & is_seed), -100)
    return clean.to(DEVICE), filled.masked_fill(masked, MASK_ID).to(DEVICE), targets.to(DEVICE)


def generate(model, prompts, count):
    """Greedy answers to lists of ids, as one batch."""
    stops, width = np.ravel(model.generation_config.eos_token_id).tolist(), max(map(len, prompts))
    stop = stops[0]
    ids = torch.tensor([[stop] * (width - len(prompt)) + prompt for prompt in prompts], device=DEVICE)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=DEVICE)
    rows = model.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False, pad_token_id=stop)
    ends = [
        min((row.index(stop) + 1 for stop in stops if stop in row), default=count) for row in rows[:, width:].tolist()
    ]
    return [row[:end] for row, end in zip(rows[:, width:].tolist(), ends, strict=True)]
