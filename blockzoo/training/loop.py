"""The training loop, the same for every objective."""

import logging
import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, closing, nullcontext
from functools import partial
from signal import SIGTERM
from typing import Any

from blockzoo.checkpoints.train_state import StateStore
from blockzoo.data.batch import Batch
from blockzoo.errors import BlockzooError
from blockzoo.options.training import EvalOptions, ExecutionOptions, OptimizerOptions, RunOptions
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
from blockzoo.training.setup import ModelSetup
from blockzoo.training.step import Trainer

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
        self._trainer = Trainer(model, run_config.objective, run_config.options, shape)
        self._backend = model.backend
        check_step_fits(self._trainer.compiled, model.backend)
        self._tokens, self._logs_to_tensorboard = 0, self._execution.tensorboard and hosts.is_leader()

    def train_to_end(self, history: list[Metrics], on_step: OnStep | None) -> TrainResult:
        folder = self._folder
        with self._open_store() as store:
            if not folder.saved_step:
                folder.update_record(initial_eval_loss=self._evaluate("before training"))
            with (
                charts.tensorboard(folder.path / TENSORBOARD, history)
                if self._logs_to_tensorboard
                else nullcontext() as board
            ):
                self._run_steps(store, history, [listener for listener in (board, on_step) if listener])
        self._export()
        self._draw(history)
        folder.update_record(finished=True)
        return self._result(history)

    def export_saved(self) -> TrainResult:
        """Export the last checkpoint. The run stays as it is, and can still be resumed."""
        with self._open_store():
            self._export()
        return self._result(self._folder.saved_history())

    def _open_store(self) -> AbstractContextManager[StateStore]:
        """Open the run's checkpoints, and restore the last one if there is any."""
        store = StateStore(self._folder.state, self._execution.keep_checkpoints)
        if self._folder.saved_step:
            log.info("Restoring step %d.", self._folder.saved_step)
            self._trainer.restore(partial(self._read, store))
        return closing(store)

    def _export(self) -> None:
        objective, path = self._config.objective, self._folder.path
        objective.export(self._trainer.model(), path, self._config.options)
        hosts.gathered(0)  # a barrier, so that no process returns before the export is there
        log.info("Exported the %s to %s.", objective.product, path)

    def _draw(self, history: list[Metrics]) -> None:
        self._folder.draw(history, is_bound=self._config.objective.held_out_is_bound)

    def _run_steps(self, store: StateStore, history: list[Metrics], listeners: list[OnStep]) -> None:
        run_config, folder, every = self._config, self._folder, self._execution.save_every
        batches = run_config.loader.batches(
            folder.saved_step, run_config.options[RunOptions].epochs, self._trainer.placer.own_rows
        )
        saved_at = drawn_at = time.monotonic()
        with deferred_signals() as signals:
            for step, batch in zip(
                range(folder.saved_step + 1, run_config.steps + 1), prefetched(batches), strict=False
            ):
                history.append(metrics := self._step(step, *batch))
                folder.log(metrics)
                failure = _notify(listeners, metrics, run_config.steps)
                signal = signals[0] if signals else SIGTERM if failure else 0
                is_due = step % every == 0 if every else time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES
                # Hosts have their own clocks and signals, and all must save together.
                is_due, signal = hosts.gathered(is_due, signal).max(axis=0).tolist()
                if is_due or signal or step == run_config.steps:
                    folder.sync_log()
                    store.save(step, self._arrays())
                    folder.saved_step, saved_at = step, time.monotonic()
                if signal or time.monotonic() - drawn_at > _SECONDS_BETWEEN_PLOTS:
                    self._draw(history)
                    drawn_at = time.monotonic()
                if signal:
                    log.warning("Stopped, and saved step %d. Run the same command again to resume.", step)
                    if failure and not signals:
                        raise failure
                    signals.append(signal)
                    return

    def _read(self, store: StateStore, shapes: dict[str, Any]) -> dict[str, Any]:
        arrays = store.restore(self._folder.saved_step, shapes | {"num_tokens": 0})
        self._tokens = int(arrays.pop("num_tokens"))
        return arrays

    def _arrays(self) -> dict[str, Any]:
        """The step's number fixes the noise and the place in the data, so these are all that a checkpoint needs."""
        return self._trainer.arrays() | {"num_tokens": self._tokens}

    def _step(self, step: int, batch: Batch, tokens: int) -> Metrics:
        optimizer, steps = self._config.options[OptimizerOptions], self._config.steps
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
            metrics["initial_eval_loss"] = self._folder.record["initial_eval_loss"]
        if self._evaluator and (step == steps or step % (self._execution.eval_every or steps) == 0):
            metrics["eval_loss"] = self._evaluate(f"at step {step}")
        return metrics

    def _evaluate(self, when: str) -> float | None:
        if self._evaluator is None:
            return None
        result = self._evaluator(self._trainer.model())
        log.info("Held-out %s %s: %.3f", "bound" if result.is_bound else "loss", when, result.loss)
        return result.loss

    def _result(self, history: list[Metrics]) -> TrainResult:
        return summarise_run(history, self._folder.record["initial_eval_loss"])


def _notify(listeners: list[OnStep], metrics: Metrics, steps: int) -> Exception | None:
    """Call the listeners. An error, such as a closed pipe, is returned, so that the run can save before raising it."""
    try:
        for listener in listeners:
            listener(metrics, steps)
    except Exception as error:
        return error
    return None
