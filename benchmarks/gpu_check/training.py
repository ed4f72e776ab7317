"""The time of a training step, and its share of the card's peak."""

import time

import jax
import measuring
import numpy as np
from flax import nnx

from blockzoo.data.batches.batch import weights_of
from blockzoo.objectives.training_data import open_loader
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import TRAINING_GROUPS, ExecutionOptions
from blockzoo.training.config import resolve_task
from blockzoo.training.step.trainer import Trainer
from gpu_check import profile
from gpu_check.models import with_random_weights

PEAKS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}  # dense bfloat16
OBJECTIVES = {
    "joint": {"objective": "joint", "mask_token_id": measuring.MASK_ID},
    "block diffusion": {"objective": "block_diffusion", "mask_token_id": measuring.MASK_ID, "block_size": 4},
    "DSpark head": {"objective": "block_draft", "head_type": "dspark"},
}


def task_and_batch(folder, text, objective, rows, length, **options):
    """Each row holds one example of `length` tokens, with its canvases."""
    options |= OBJECTIVES[objective] | {"batch_size": rows, "max_length": length}
    task = resolve_task(folder, Keywords(options, *TRAINING_GROUPS))
    loader = open_loader(task.metadata, text, task.row_builder, task.options)
    slots = max(loader.store.slots)
    loader = open_loader(task.metadata, text, task.row_builder, task.options.replace(row_length=slots + -slots % 16))
    return task, *next(loader.batches())


def useful_operations(task, model, batch):
    """Two for each active weight and slot in a forward pass, and two more for each of the two gradients.

    Attention's own products are left out, and so are padding and the logits of slots that are not scored.
    """

    def active(module):
        config, weights = model.config, jax.tree.leaves(nnx.state(module, nnx.Param))
        share = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)
        return sum(x.size * (share if x.ndim == 3 else 1) for x in weights)

    table = model.config.vocab_size * model.config.hidden_size
    slots, scored = float(batch["validity_mask"].sum()), float(np.count_nonzero(weights_of(batch)))
    if not (head := getattr(model.model, "head", None)):
        return 6 * (active(model.model.layers) * slots + table * scored)
    drafts = scored * head.config.draft_count
    of_context = active(head.fc) + sum(active(x.self_attn.k_proj) + active(x.self_attn.v_proj) for x in head.layers)
    of_drafts = active(head.layers) + active(head.markov_head.markov_w2)
    # The frozen output matrix gives the teacher's logits, the head's, and their gradient.
    return (2 * active(model.model.layers) + 6 * of_context) * slots + 6 * (of_drafts + table) * drafts


def prepared(task, batch, backend):
    model = task.metadata.build(backend.for_training(task.options[ExecutionOptions], None))
    is_frozen = task.objective.freezes_base(task.options)
    task.objective.prepare_model(with_random_weights(model, "bfloat16" if is_frozen else "float32"), task.options)
    operations = useful_operations(task, model, batch)
    return Trainer(model, task.objective, task.options, batch["token_ids"].shape), operations


def measure(folder, text, objective, backend, sizes, report):
    task, batch, tokens = task_and_batch(folder, text, objective, sizes.rows, sizes.length)
    trainer, operations = prepared(task, batch, backend)

    def steps(count):
        return float([trainer.step(batch, 1e-4) for _ in range(count)][-1].loss)

    started, first = time.perf_counter(), steps(1)
    compiled = time.perf_counter()
    last = steps(sizes.steps)
    seconds, device = (time.perf_counter() - compiled) / sizes.steps, jax.local_devices()[0]
    notes = [f"loss {first:.2f} to {last:.2f}", f"{operations / seconds / 1e12:.0f} useful TFLOP/s"]
    notes += [f"{operations / seconds / x:.1%} of the peak" for name, x in PEAKS.items() if name in device.device_kind][
        :1
    ]
    notes += [f"{stats['peak_bytes_in_use'] / 1e9:.0f} GB"] if (stats := device.memory_stats()) else []
    notes += [f"{compiled - started:.0f} s to the first step"]
    report(work := f"{folder.name}, {objective}", ", ".join(notes), speed=tokens / seconds, failed=not last < first)
    profile.report_on(report, work, lambda: steps(2), 2)
