"""--with-head: fine-tune, train a head for the result in a run of its own, and measure the two together."""

import gc
import logging
import shlex
from dataclasses import replace
from itertools import count
from pathlib import Path

import jax

from blockzoo.checkpoints.export.card import HEAD_SECTION, own_head_section
from blockzoo.checkpoints.export.engines import serving_commands
from blockzoo.checkpoints.export.output_folder import set_card_section
from blockzoo.checkpoints.metadata import HEAD_FOLDER, CheckpointMetadata
from blockzoo.checkpoints.tensors.reader import WeightReader
from blockzoo.data.readers import Data, hub_ids
from blockzoo.errors import BlockzooError
from blockzoo.objectives.heads.base import BlockDraft
from blockzoo.objectives.registry import choose_objective
from blockzoo.options.generation import DEFAULT_NEW_TOKENS
from blockzoo.options.keywords import Keywords, flatten
from blockzoo.options.model import MeshOptions, WeightOptions
from blockzoo.options.training import TRAINING_GROUPS, HeadOptions, RunOptions
from blockzoo.training.config import Task, resolve_task
from blockzoo.training.evaluation.speed_up import measure_speed_up
from blockzoo.training.head_data import HeadData
from blockzoo.training.launch import Listeners, claimed, launch
from blockzoo.training.run.folder import RunFolder
from blockzoo.training.run.metrics import HeadResult, TrainResult
from blockzoo.training.run.migrations import with_earlier_defaults

log = logging.getLogger(__name__)

_STAGES = "1/4 Fine-tuning", "2/4 Answering the head's prompts", "3/4 Training the head", "4/4 Measuring"
# What the head's run takes over from the fine-tune's options.
_SHARED = """head_layers draft_slots draft_vocab slot_weights head_format max_length seed mesh quantize remat
    compute_dtype offload_optimizer attention save_every keep_checkpoints tensorboard report_to""".split()  # noqa: SIM905


def train_with_head(
    task: Task, folder: RunFolder, data: Data, eval_data: Data | None, listeners: Listeners, *, data_may_change: bool
) -> TrainResult:
    """Every stage resumes, and a finished one is passed over."""
    asked = task.options[HeadOptions]
    head_options = {name: task.options.flat[name] for name in _SHARED}
    head_options |= {
        "objective": BlockDraft.name,
        "head_type": asked.with_head,
        "learning_rate": asked.head_learning_rate,
    }
    _check(task)
    head_path = folder.path / HEAD_FOLDER
    # Another --output-dir, which a run's messages usually advise, would repeat the fine-tune.
    head_folder = RunFolder(head_path, elsewhere=f"or remove {head_path} to train a new head.")
    planned = with_earlier_defaults(Keywords(head_options, *TRAINING_GROUPS), head_folder.stored_record())
    choose_objective(task.metadata, planned.flat).warn_before_training(task.metadata)
    head_data = HeadData(task, data, eval_data)

    with claimed(task, folder):
        on_tuning = listeners._replace(title=_STAGES[0])
        tuning, tuned = launch(
            task, folder, data, eval_data, on_tuning, data_may_change=data_may_change, may_be_done=True
        )
        gc.collect()  # the fine-tune's weights and moments make room for the head's

        _set_outdated_head_aside(head_folder, CheckpointMetadata.read(folder.path))
        inputs = head_data.after(tuning, tuned.metrics[-1]["num_tokens"])
        keywords = Keywords(head_options | inputs.options, *TRAINING_GROUPS)
        head_task = resolve_task(folder.path, with_earlier_defaults(keywords, head_folder.stored_record()))
        head_task = head_task._replace(metadata=head_task.metadata.trained_on(hub_ids(asked.head_data or ())))
        on_head = listeners._replace(title=_STAGES[2], answering_title=_STAGES[1], marks={"stage": "head"})
        with claimed(head_task, head_folder):
            may_change = data_may_change or not head_folder.record  # answers alone are simply written anew
            _, head = launch(
                head_task, head_folder, inputs.data, None, on_head, data_may_change=may_change, may_be_done=True
            )
        gc.collect()

        speed_up = None
        if tuning.held_out:
            speed_up = measure_speed_up(
                folder.path,
                tuning.held_out,
                task.options[RunOptions].max_new_tokens or DEFAULT_NEW_TOKENS,
                flatten(task.options[MeshOptions], task.options[WeightOptions]),
                lambda done, total: listeners.on_progress(_STAGES[3], done, total, ""),
            )
        else:
            log.warning("This run began without held-out data, so the head is not measured. Use `eval --generate`.")
        drafts = speed_up.best_drafts if speed_up else head_task.options[RunOptions].draft_slots
        assert drafts
        section = own_head_section(speed_up.describe() if speed_up else [], _commands(head_task, Path(), drafts))
        set_card_section(folder.path, HEAD_SECTION, section)
    return replace(tuned, head=HeadResult(head.metrics, speed_up, _commands(head_task, folder.path, drafts)))


def _check(task: Task) -> None:
    if task.metadata.is_diffusion or task.objective.imitates_base:
        product = "block-diffusion model" if task.metadata.is_diffusion else task.objective.product
        raise BlockzooError(f"--with-head needs a causal fine-tune, and this run makes a {product}. Leave it out.")
    if task.options[RunOptions].no_merge:
        raise BlockzooError("Engines run a head on merged weights. Leave --no-merge or --with-head out.")
    if jax.process_count() > 1:
        raise BlockzooError(
            f"--with-head runs in one process. Leave it out, and then use --objective {BlockDraft.name}."
        )


def _set_outdated_head_aside(folder: RunFolder, base: CheckpointMetadata) -> None:
    """A fine-tune that was extended has other weights, and needs a new head."""
    if (record := folder.stored_record()) and record.digests.model != WeightReader(base).digest():
        places = (folder.path.with_name(f"{HEAD_FOLDER}-old-{number}") for number in count(1))
        place = folder.path.rename(next(place for place in places if not place.exists()))
        log.warning("The model has changed since its head was trained, so a new one is. The old one is in %s.", place)


def _commands(task: Task, folder: Path, drafts: int) -> dict[str, str]:
    """For the head's task."""
    run = task.options[RunOptions]
    others = serving_commands(
        task.metadata.architecture.model_type,
        *(str(folder), str(folder / HEAD_FOLDER), str(run.head_type), drafts),
        drafts_all_tokens=not 0 < (run.draft_vocab or 0) < task.metadata.config.vocab_size,
    )
    quantize = task.options[WeightOptions].quantize
    own = ["blockzoo", "serve", "--model", str(folder), *(["--quantize", quantize] if quantize else [])]
    return {"blockzoo": shlex.join(own)} | others
