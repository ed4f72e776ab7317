"""The peer in training: Qwen3 in PyTorch, with `flex_attention`, `torch.compile` and a fused AdamW.

It gets blockzoo's batches, keeps float32 weights under bfloat16 autocast, and takes logits at the scored slots only.
On a CPU, where `flex_attention` has no gradient, it runs uncompiled with a dense mask.
"""

import time

import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, create_mask, flex_attention

ON_GPU = torch.cuda.is_available()
compiled = torch.compile(dynamic=False, disable=not ON_GPU)
block_mask = compiled(create_block_mask) if ON_GPU else create_mask
_LOSS_CHUNK = 4096  # a head's two sets of logits would not fit at once


def mask_of(queries, keys):
    """Each is four tensors [rows, slots]: example, position, block and canvas."""
    (example, _, block, canvas), (key_example, _, key_block, key_canvas) = queries, keys

    def sees(row, head, query, key):
        history = (key_canvas[row, key] == 0) & (key_block[row, key] < block[row, query])
        own = (key_canvas[row, key] == canvas[row, query]) & (key_block[row, key] == block[row, query])
        return (key_example[row, key] == example[row, query]) & (history | own)

    return block_mask(sees, len(example), None, example.shape[1], key_example.shape[1], device=example.device)


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        size, inner, self.head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
        queries, keys = config["num_attention_heads"] * self.head, config["num_key_value_heads"] * self.head
        shapes = (
            (size, queries),
            (size, keys),
            (size, keys),
            (queries, size),
            (size, inner),
            (size, inner),
            (inner, size),
        )
        self.q, self.k, self.v, self.o, self.gate, self.up, self.down = (nn.Linear(*x, bias=False) for x in shapes)
        self.norms = nn.ModuleList(nn.RMSNorm(width, 1e-6) for width in (size, size, self.head, self.head))

    def heads(self, x, norm=None, turn=None):
        x = x.unflatten(-1, (-1, self.head)).transpose(1, 2)
        if norm is None:
            return x
        (first, second), (cos, sin) = norm(x.float()).chunk(2, -1), turn[:, :, :, -x.shape[2] :]
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(x.dtype)

    @compiled
    def forward(self, x, turn, mask, context=None):
        """A head's layer also attends to a `context`, which stands before x."""
        normed = self.norms[0](x.float()).to(x.dtype)
        seen = normed if context is None else torch.cat([context, normed], 1)
        query, key = self.heads(self.q(normed), self.norms[2], turn), self.heads(self.k(seen), self.norms[3], turn)
        attend = flex_attention if ON_GPU else functional.scaled_dot_product_attention
        mixed = attend(
            query, key, self.heads(self.v(seen)), enable_gqa=True, **{"block_mask" if ON_GPU else "attn_mask": mask}
        )
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        normed = self.norms[1](x.float()).to(x.dtype)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class Stack(nn.Module):
    def __init__(self, config, depth):
        super().__init__()
        self.layers, self.norm = nn.ModuleList(Layer(config) for _ in range(depth)), nn.RMSNorm(config["hidden_size"])
        self.frequencies = config["rope_theta"] ** -(torch.arange(0, config["head_dim"], 2) / config["head_dim"])

    def forward(self, x, queries, keys, context=None):
        """The normed output, and that of each layer."""
        angle = keys[1][:, None, :, None] * self.frequencies
        turn, mask, outputs = torch.stack([angle.cos(), angle.sin()]), mask_of(queries, keys), [x.bfloat16()]
        for layer in self.layers:
            outputs.append(layer(outputs[-1], turn, mask, context))
        return self.norm(outputs[-1].to(self.norm.weight.dtype)).bfloat16(), outputs[1:]


@compiled
def token_loss(hidden, table, targets, weights):
    return functional.cross_entropy((hidden @ table.T).float(), targets, reduction="none") @ weights


@compiled
def distillation_loss(hidden, teacher, previous, table, bias_table, weights):
    log_probs = (hidden @ table.T + previous @ bias_table.T).float().log_softmax(-1)
    target = (teacher @ table.T).float().log_softmax(-1)
    return ((target.exp() * (target - log_probs)).sum(-1) * weights).sum()


class Model(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.table = nn.Parameter(0.02 * torch.randn(config["vocab_size"], config["hidden_size"]))
        self.stack = Stack(config, config["num_hidden_layers"])

    def forward(self, batch):
        hidden = self.stack(functional.embedding(batch["token_ids"], self.table), batch["slots"], batch["slots"])[0]
        return token_loss(hidden.flatten(0, 1)[batch["sources"]], self.table, batch["targets"], batch["weights"])


class ModelWithHead(nn.Module):
    """A DSpark head beside a frozen base."""

    def __init__(self, config, head):
        super().__init__()
        size, self.taps = config["hidden_size"], head["target_layer_ids"]
        self.base, self.stack = Model(config).bfloat16().requires_grad_(False), Stack(config, head["layers"])
        self.fc, self.norm = nn.Linear(len(self.taps) * size, size, bias=False), nn.RMSNorm(size)
        self.markov = nn.ParameterList(0.02 * torch.randn(config["vocab_size"], head["rank"]) for _ in range(2))

    def forward(self, batch):
        table, slots, blocks = self.base.table, batch["slots"], batch["block_slots"]
        with torch.no_grad():
            teacher, outputs = self.base.stack(table[batch["token_ids"]], slots, slots)
        context = self.norm(self.fc(torch.cat([outputs[tap] for tap in self.taps], -1)).float()).bfloat16()
        hidden = self.stack(table[batch["block_ids"]], blocks, torch.cat([slots, blocks], 2), context)[0].flatten(0, 1)
        previous = functional.embedding(batch["token_ids"].flatten()[batch["sources"]], self.markov[0])
        parts = (
            x.split(_LOSS_CHUNK) for x in (hidden, teacher.flatten(0, 1)[batch["sources"]], previous, batch["weights"])
        )
        return sum(
            distillation_loss(*own, table, self.markov[1], weights) for *own, weights in zip(*parts, strict=True)
        )


def measure(name, config, head, microbatches, tokens, sizes, report):
    torch.set_default_device("cuda" if ON_GPU else "cpu")
    model = ModelWithHead(config, head) if head else Model(config)
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-4, betas=(0.9, 0.95), fused=True)
    microbatches = [{key: torch.as_tensor(x) for key, x in batch.items()} for batch in microbatches]

    def step():
        total = 0
        for batch in microbatches:
            with torch.autocast(trained[0].device.type, torch.bfloat16):
                loss = model(batch)
            loss.backward()
            total += loss.detach()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return total

    first = float([step(), step()][0])
    ON_GPU and torch.cuda.synchronize()
    started, last = time.perf_counter(), float([step() for _ in range(sizes.steps)][-1])
    seconds = (time.perf_counter() - started) / sizes.steps
    used = f", {torch.cuda.max_memory_allocated() / 1e9:.0f} GB" if ON_GPU else ""
    report(f"{name}, PyTorch", f"loss {first:.2f} to {last:.2f}{used}", speed=tokens / seconds, failed=not last < first)
