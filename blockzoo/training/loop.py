"""The training loop, the same for every objective."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from signal import SIGTERM
from typing import Any

from blockzoo.data.batch import Batch
from blockzoo.errors import BlockzooError
from blockzoo.objectives.base import Objective
from blockzoo.options.data import BatchOptions
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import EvalOptions, ExecutionOptions, OptimizerOptions
from blockzoo.sharding import hosts
from blockzoo.training import charts
from blockzoo.training.config import RunConfig
from blockzoo.training.device_batch import prefetched
from blockzoo.training.held_out import Evaluator
from blockzoo.training.interrupts import deferred_signals
from blockzoo.training.memory import check_step_fits
from blockzoo.training.metrics import Metrics, TrainResult, summarise_run
from blockzoo.training.optimizer import learning_rate
from blockzoo.training.run_folder import TENSORBOARD, RunFolder
from blockzoo.training.run_record import RunRecord, Stage
from blockzoo.training.setup import ModelSetup
from blockzoo.training.step import Trainer
from blockzoo.training.untrained_tokens import warn_of_untrained_tokens

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 600
_SECONDS_BETWEEN_PLOTS = 120

OnStep = Callable[[Metrics, int], None]


class Run:
    def __init__(self, run_config: RunConfig, folder: RunFolder, setup: ModelSetup) -> None:
        self._config, self._folder = run_config, folder
        self._execution = run_config.options[ExecutionOptions]
        self._evaluator = (
            Evaluator(run_config.objective, run_config.held_out, EvalOptions()) if run_config.held_out else None
        )
        loader = run_config.loader
        log.info(
            "Training on %s examples (%s tokens) for %s steps, each of %d x %d slots.",
            *(f"{number:,}" for number in (len(loader.store), loader.store.tokens, run_config.steps)),
            *(loader.batch_size, loader.row_length),
        )
        model, shape = setup.model(), (loader.batch_size, loader.row_length)
        if run_config.objective.needs_trained_output_rows(run_config.options):
            warn_of_untrained_tokens(model, loader.store)
        self._trainer = Trainer(model, run_config.objective, run_config.options, shape)
        self._backend = model.backend
        check_step_fits(self._trainer.compiled, model.backend)
        self._logs_to_tensorboard = self._execution.tensorboard and hosts.is_leader()
        self._initial_eval_loss: float | None = None
        self._tokens = _restore(self._trainer, folder) if folder.saved_step else 0

    def train_to_end(self, record: RunRecord, on_step: OnStep | None) -> TrainResult:
        folder = self._folder
        with hosts.together():
            history = folder.begin(record, self._config.settings)
        self._initial_eval_loss = record.initial_eval_loss
        if not folder.saved_step:
            self._initial_eval_loss = self._evaluate("before training")
            folder.update_record(initial_eval_loss=self._initial_eval_loss)
        with (
            charts.tensorboard(folder.path / TENSORBOARD, history) if self._logs_to_tensorboard else nullcontext()
        ) as board:
            self._run_steps(record.stages, history, [listener for listener in (board, on_step) if listener])
        _export(self._trainer, self._config.objective, self._config.options, folder)
        self._draw(history)
        folder.update_record(finished=True)
        return summarise_run(history, self._initial_eval_loss)

    def _draw(self, history: list[Metrics]) -> None:
        self._folder.draw(history, is_bound=self._config.objective.held_out_is_bound)

    def _run_steps(self, stages: list[Stage], history: list[Metrics], listeners: list[OnStep]) -> None:
        run_config, folder, every = self._config, self._folder, self._execution.save_every
        saved_at = drawn_at = time.monotonic()
        with deferred_signals() as signals:
            for step, stage, batch in prefetched(self._steps_after(folder.saved_step, stages)):
                history.append(metrics := self._step(step, stage.steps, *batch))
                folder.log(metrics)
                failure = _notify(listeners, metrics, run_config.steps)
                signal = signals[0] if signals else SIGTERM if failure else 0
                is_due = step % every == 0 if every else time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES
                # Hosts have their own clocks and signals, and all must save together.
                is_due, signal = hosts.gathered(is_due, signal).max(axis=0).tolist()
                if is_due or signal or step == run_config.steps:
                    folder.sync_log()
                    folder.store.save(step, self._arrays(), self._execution.keep_checkpoints)
                    saved_at = time.monotonic()
                if signal or time.monotonic() - drawn_at > _SECONDS_BETWEEN_PLOTS:
                    self._draw(history)
                    drawn_at = time.monotonic()
                if signal:
                    log.warning("Stopped, and saved step %d. Run the same command again to resume.", step)
                    if failure and not signals:
                        raise failure
                    signals.append(signal)
                    return

    def _steps_after(self, done: int, stages: list[Stage]) -> Iterator[tuple[int, Stage, tuple[Batch, int]]]:
        loader = self._config.loader
        for stage in stages:
            if stage.until > done:
                # Data that has shrunk since the run began repeats past its epochs.
                epochs = stage.epochs if stage.epochs and loader.steps(stage.epochs) >= stage.steps else None
                batches = loader.batches(done, epochs, self._trainer.placer.own_rows)
                for step, batch in zip(range(done + 1, stage.until + 1), batches, strict=False):
                    yield step, stage, batch
                done = stage.until

    def _arrays(self) -> dict[str, Any]:
        """The step's number fixes the noise and the place in the data, so these are all that a checkpoint needs."""
        return self._trainer.arrays() | {"num_tokens": self._tokens}

    def _step(self, step: int, steps: int, batch: Batch, tokens: int) -> Metrics:
        optimizer = self._config.options[OptimizerOptions]
        peak, warmup = optimizer.learning_rate, optimizer.warmup_steps
        assert peak and warmup is not None  # the run's config has every default filled in
        rate = learning_rate(step, peak=peak, warmup=warmup, steps=steps, in_float64=self._backend.has_float64)
        started = time.perf_counter()
        loss, grad_norm, objective_metrics = self._trainer.step(batch, rate)
        if not math.isfinite(loss + grad_norm):
            raise BlockzooError(
                f"The loss or its gradient is not finite at step {step}, so the run stopped. "
                f"{self._folder.what_is_kept} Start again in another --output-dir, with a lower --learning-rate."
            )
        self._tokens += tokens
        metrics = {"step": step, "loss": loss, "learning_rate": rate, "grad_norm": grad_norm}
        metrics |= {"num_tokens": self._tokens, "tokens_per_second": tokens / (time.perf_counter() - started)}
        metrics |= objective_metrics
        if self._evaluator and step == 1:
            metrics["initial_eval_loss"] = self._initial_eval_loss
        if self._evaluator and (step == steps or step % (self._execution.eval_every or steps) == 0):
            metrics["eval_loss"] = self._evaluate(f"at step {step}")
        return metrics

    def _evaluate(self, when: str) -> float | None:
        if self._evaluator is None:
            return None
        result = self._evaluator(self._trainer.model())
        log.info("Held-out %s %s: %.3f", "bound" if result.is_bound else "loss", when, result.loss)
        return result.loss


def export_saved(objective: Objective, options: Keywords, folder: RunFolder, setup: ModelSetup) -> TrainResult:
    """Export the newest sound checkpoint, with no data and no compiled step. The run can still be resumed."""
    record = folder.record
    assert record
    folder.refuse_older_export()
    trainer = Trainer(setup.model(), objective, options, (options[BatchOptions].rows, record.row_length))
    _restore(trainer, folder)
    folder.refuse_older_export()  # again, since damage to a step without checksums shows only when it is read
    _export(trainer, objective, options, folder)
    if record.finished and folder.saved_step < record.steps:
        log.warning(
            "The export is now that of step %d, though the run had reached step %d. "
            "Run the command without --export-only to train the lost steps again.",
            *(folder.saved_step, record.steps),
        )
    return summarise_run(folder.saved_history, record.initial_eval_loss)


def _restore(trainer: Trainer, folder: RunFolder) -> int:
    """Give the trainer the state of the run's checkpoint, and return that step's count of tokens."""
    return int(trainer.restore(lambda shapes: folder.store.restore(shapes | {"num_tokens": 0}))["num_tokens"])


def _export(trainer: Trainer, objective: Objective, options: Keywords, folder: RunFolder) -> None:
    objective.export(trainer.model(), folder.path, options)
    hosts.gathered(0)  # a barrier, so that no process returns before the export is there
    folder.update_record(exported_step=folder.saved_step)
    log.info("Exported the %s to %s.", objective.product, folder.path)


def _notify(listeners: list[OnStep], metrics: Metrics, steps: int) -> Exception | None:
    """Call the listeners. An error, such as a closed pipe, is returned, so that the run can save before raising it."""
    try:
        for listener in listeners:
            listener(metrics, steps)
    except Exception as error:
        return error
    return None
