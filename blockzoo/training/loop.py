"""The training loop, the same for every objective."""

import hashlib
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from signal import SIGTERM
from typing import Any, NamedTuple

import jax

from blockzoo.checkpoints.export.card import TRAINING_SECTION
from blockzoo.checkpoints.export.output_folder import set_card_section
from blockzoo.errors import BlockzooError
from blockzoo.objectives.base import Objective
from blockzoo.options.data import BatchOptions
from blockzoo.options.functions import FunctionError
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import EvalOptions, ExecutionOptions, OptimizerOptions, RunOptions
from blockzoo.sharding import hosts
from blockzoo.training.config import RunConfig
from blockzoo.training.evaluation.held_out import Evaluator
from blockzoo.training.run import charts
from blockzoo.training.run.best_step import best_step, evaluations_since_best
from blockzoo.training.run.folder import TENSORBOARD, RunFolder
from blockzoo.training.run.interrupts import deferred_signals
from blockzoo.training.run.metrics import Metrics, TrainResult, summarise_run
from blockzoo.training.run.record import RunRecord, Stage
from blockzoo.training.run.trackers import TrackedRun, tracking
from blockzoo.training.setup import ModelSetup
from blockzoo.training.step.device_batch import prefetched
from blockzoo.training.step.memory import check_step_fits
from blockzoo.training.step.optimizer import learning_rate
from blockzoo.training.step.train_step import StepResult
from blockzoo.training.step.trainer import Trainer

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_SAVES = 600
_SECONDS_BETWEEN_PLOTS = 120
_EVALUATIONS = 10  # of a run that needs some, without --eval-every

OnStep = Callable[[Metrics, int], None]


class _RunningStep(NamedTuple):
    """A step that the device has been given, and whose results have not been read."""

    step: int
    steps: int  # of its stage
    rate: float
    tokens: int
    results: list[StepResult]  # of each update
    batch_metrics: Metrics


class Run:
    """Loads the model, runs the steps with their logs, evaluations and checkpoints, and exports the result."""

    def __init__(self, run_config: RunConfig, folder: RunFolder, setup: ModelSetup) -> None:
        self._config = run_config
        self._folder = folder
        self._setup = setup
        self._execution = run_config.options[ExecutionOptions]
        objective = run_config.objective
        data = run_config.data
        self._held_out = objective.for_held_out(run_config.metadata)
        self._evaluator = Evaluator(self._held_out, run_config.held_out, EvalOptions()) if run_config.held_out else None
        log.info("Training on %s.", data.summary(run_config.steps))
        model = setup.model()
        data.check_model(model)
        if not folder.saved_step:
            objective.start_from_data(model, data)
        self._trainer = Trainer(model, objective, run_config.options, data.loader.shape, setup.reference())
        self._backend = model.backend
        check_step_fits(self._trainer.compiled, model.backend)
        self._initial_eval_loss: float | None = None
        self._tokens = _restore(self._trainer, folder) if folder.saved_step else 0
        self._done = folder.saved_step
        self._running = deque[_RunningStep]()
        self._clock = 0.0  # when the device began the oldest running step
        self._history: list[Metrics] = []
        self._listeners: list[OnStep] = []
        self._failure: Exception | None = None  # of a listener

    def train_to_end(self, record: RunRecord, on_step: OnStep) -> TrainResult:
        folder = self._folder
        with hosts.together():
            self._history = history = folder.begin(record, self._config.settings)
        self._initial_eval_loss = record.initial_eval_loss
        if not folder.saved_step:
            self._initial_eval_loss = self._evaluate("before training")
            folder.update_record(initial_eval_loss=self._initial_eval_loss)
        with ExitStack() as stack:
            self._listeners = [*self._dashboards(record, stack), on_step]
            self._run_steps(record.stages)
        _export(self._trainer, self._setup, self._config.objective, self._config.options, folder, history)
        self._draw()
        folder.update_record(finished=True, stopped_at=self._done if self._done < record.steps else None)
        assert folder.record
        return summarise_run(history, folder.record, self._config.objective.judged_by)

    def _dashboards(self, record: RunRecord, stack: ExitStack) -> Iterator[OnStep]:
        path = self._folder.path.resolve()
        if self._execution.tensorboard and hosts.is_leader():
            yield stack.enter_context(charts.tensorboard(path / TENSORBOARD, self._history))
        if self._execution.report_to and hosts.is_leader():
            run_id = hashlib.sha256(f"{record.started} {record.digests}".encode()).hexdigest()[:12]
            run = TrackedRun(run_id, path, self._config.settings)
            yield stack.enter_context(tracking(self._execution.report_to, run))

    def _draw(self) -> None:
        self._folder.draw(self._history, is_bound=self._held_out.held_out_is_bound)

    def _run_steps(self, stages: list[Stage]) -> None:
        folder = self._folder
        every = self._execution.save_every
        last = self._config.steps
        saved_at = drawn_at = time.monotonic()
        if self._is_out_of_patience():
            return
        with deferred_signals() as signals, self._saving_if_a_function_fails():
            for step, stage, item in prefetched(self._steps_after(folder.saved_step, stages)):
                self._running.append(self._start(step, stage.steps, item))
                evaluates = self._evaluates(step, stage.steps)
                needs_weights = self._config.data.needs_latest_weights or step == last or evaluates
                self._finish_steps(leaving=0 if needs_weights else self._backend.steps_ahead)
                signal = signals[0] if signals else SIGTERM if self._failure else 0
                is_due = step % every == 0 if every else time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES
                is_due |= evaluates and self._best_step() == step
                gives_up = evaluates and step < last and self._is_out_of_patience()
                # Hosts have their own clocks and signals, and all must save together.
                is_due, signal = hosts.gathered(is_due, signal).max(axis=0).tolist()
                if is_due or signal or gives_up or step == last:
                    self._save()
                    saved_at = time.monotonic()
                if signal or time.monotonic() - drawn_at > _SECONDS_BETWEEN_PLOTS:
                    self._draw()
                    drawn_at = time.monotonic()
                if signal:
                    log.warning("Stopped, and saved step %d. Run the same command again to resume.", step)
                    if self._failure and not signals:
                        raise self._failure
                    signals.append(signal)
                    return
                if gives_up:
                    log.info("Stopping at step %d, since the held-out loss has not fallen within --patience.", step)
                    return

    def _is_out_of_patience(self) -> bool:
        return evaluations_since_best(self._history) >= (self._execution.patience or math.inf)

    def _steps_after(self, done: int, stages: list[Stage]) -> Iterator[tuple[int, Stage, Any]]:
        loader = self._config.data.loader
        # A user's noise schedule may fail, and must then do so on every host.
        own_rows = None if self._config.options[BatchOptions].noise else self._trainer.placer.own_rows
        for stage in stages:
            if stage.until > done:
                # Data that has shrunk since the run began repeats past its epochs.
                epochs = stage.epochs if stage.epochs and loader.steps(stage.epochs) >= stage.steps else None
                items = loader.batches(done, epochs, own_rows)
                for step, item in zip(range(done + 1, stage.until + 1), items, strict=False):
                    yield step, stage, item
                done = stage.until

    def _save(self) -> None:
        """Saves the trainer's state. The step's number fixes the noise and the place in the data."""
        self._finish_steps()  # so that no step is saved before its loss is known to be finite
        self._folder.sync_log()
        arrays = self._trainer.arrays() | {"num_tokens": self._tokens}
        self._folder.store.save(self._done, arrays, self._execution.keep_checkpoints, self._best_step())

    def _best_step(self) -> int | None:
        """With --keep-best: the best of the saved steps and the present one."""
        if not self._execution.keep_best:
            return None
        return best_step(self._history, {*self._folder.store.steps(), self._done})

    @contextmanager
    def _saving_if_a_function_fails(self) -> Iterator[None]:
        """Saves the run if a user's reward or noise function fails. That is between steps, with sound weights."""
        try:
            yield
        except FunctionError as error:
            if self._running or self._done > self._folder.saved_step:
                self._save()
            kept = f"The run stopped in step {self._done + 1}. {self._folder.what_is_kept}"
            raise BlockzooError(f"{error} {kept} The same command goes on from there.") from error.__cause__

    def _start(self, step: int, steps: int, item: Any) -> _RunningStep:
        """Makes the step's batch from an item of the loader, and hands it to the device."""
        optimizer = self._config.options[OptimizerOptions]
        peak, warmup = optimizer.learning_rate, optimizer.warmup_steps
        assert peak and warmup is not None  # the run's config has every default filled in
        rate = learning_rate(step, peak=peak, warmup=warmup, steps=steps)
        if not self._running:
            self._clock = time.perf_counter()
        batch, tokens, batch_metrics = self._config.data.batch(item, self._trainer.model, step, self._config.steps)
        results = [self._trainer.step(batch, rate) for _ in range(self._config.objective.updates)]
        return _RunningStep(step, steps, rate, tokens, results, batch_metrics)

    def _finish_steps(self, leaving: int = 0) -> None:
        """Wait for the running steps but the latest `leaving`, and report them."""
        while len(self._running) > leaving:
            self._history.append(metrics := self._metrics_of(self._running.popleft()))
            self._folder.log(metrics)
            self._failure = self._failure or _notify(self._listeners, metrics, self._config.steps)

    def _metrics_of(self, running: _RunningStep) -> Metrics:
        step = running.step
        results = jax.device_get(running.results)
        loss, grad_norm, objective_metrics = jax.tree.map(lambda *x: sum(map(float, x)) / len(x), *results)
        if not math.isfinite(loss + grad_norm):
            raise BlockzooError(
                f"The loss or its gradient is not finite at step {step}, so the run stopped. "
                f"{self._folder.what_is_kept} Start again in another --output-dir, with a lower --learning-rate."
            )
        seconds = time.perf_counter() - self._clock
        self._clock += seconds
        self._tokens += running.tokens
        self._done = step
        metrics = {"step": step, "loss": loss, "learning_rate": running.rate, "grad_norm": grad_norm}
        metrics |= {"num_tokens": self._tokens, "tokens_per_second": running.tokens / seconds}
        metrics |= objective_metrics | running.batch_metrics
        if self._evaluator and step == 1:
            metrics["initial_eval_loss"] = self._initial_eval_loss
        if self._evaluates(step, running.steps):
            metrics["eval_loss"] = self._evaluate(f"at step {step}")
        return metrics

    def _evaluates(self, step: int, steps: int) -> bool:
        by_default = math.ceil(steps / _EVALUATIONS) if self._execution.watches_held_out else steps
        return self._evaluator is not None and (step == steps or step % (self._execution.eval_every or by_default) == 0)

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
    _export(trainer, setup, objective, options, folder, folder.saved_history)
    if record.finished and folder.saved_step < record.last_step:
        log.warning(
            "The export is now that of step %d, though the run had reached step %d. "
            "Run the command without --export-only to train the lost steps again.",
            *(folder.saved_step, record.last_step),
        )
    assert folder.record
    return summarise_run(folder.saved_history, folder.record, objective.judged_by)


def _restore(trainer: Trainer, folder: RunFolder) -> int:
    """Give the trainer the state of the run's checkpoint, and return that step's count of tokens."""
    return int(trainer.restore(lambda shapes: folder.store.restore(shapes | {"num_tokens": 0}))["num_tokens"])


def _export(
    trainer: Trainer,
    setup: ModelSetup,
    objective: Objective,
    options: Keywords,
    folder: RunFolder,
    history: list[Metrics],
) -> None:
    """Exports the saved step, which the trainer holds, or with --keep-best an earlier one."""
    step = folder.saved_step
    if options[ExecutionOptions].keep_best:
        step = best_step(history, folder.store.steps()) or step
        log.info("Step %d has the lowest held-out loss of those that are saved.", step)
    if step != folder.saved_step:
        trainer.restore(lambda shapes: folder.store.restore_earlier(step, shapes | {"num_tokens": 0}))
    objective.export(setup.for_export(trainer.model()), folder.path, options)
    if hosts.is_leader():
        set_card_section(folder.path, TRAINING_SECTION, _described(objective, step, history))
    hosts.gathered(0)  # a barrier, so that no process returns before the export is there
    folder.update_record(exported_step=step)
    log.info("Exported the %s to %s.", "adapter" if options[RunOptions].no_merge else objective.product, folder.path)


def _described(objective: Objective, step: int, history: list[Metrics]) -> str:
    by_step = {line["step"]: line for line in history}
    before = by_step.get(1, {}).get("initial_eval_loss")
    after = by_step.get(step, {}).get("eval_loss")
    text = f"Trained with `--objective {objective.name}` for {step:,} steps."
    return text if None in (before, after) else f"{text} The held-out loss went from {before:.3f} to {after:.3f}."


def _notify(listeners: list[OnStep], metrics: Metrics, steps: int) -> Exception | None:
    """Call the listeners. An error, such as a closed pipe, is returned, so that the run can save before raising it."""
    try:
        for listener in listeners:
            listener(metrics, steps)
    except Exception as error:
        return error
    return None
