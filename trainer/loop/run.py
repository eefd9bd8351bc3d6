"""The loop: step, evaluate, save, and stop."""

import dataclasses
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

from trainer import events
from trainer.errors import ConfigError, Interrupted, suggest
from trainer.loop.evaluation import evaluate
from trainer.loop.faults import Signals, require_finite_loss
from trainer.loop.feed import Feed
from trainer.loop.progress import Progress
from trainer.loop.settings import Settings
from trainer.loop.snapshots import Snapshots
from trainer.loop.tally import Tally
from trainer.loop.updater import Updater
from trainer.parallel.strategies import OneDevice

CHECK_EVERY = 50  # Steps between looks at the loss. Each look makes the host wait for a GPU.
_ASKED = 1  # A callback's wish to stop. Signals have higher numbers, and so win.


@dataclasses.dataclass
class Run:
    """One call of `Trainer.fit`."""

    settings: Settings
    strategy: OneDevice
    feed: Feed
    val: Iterable[Any] | None
    updater: Updater
    snapshots: Snapshots
    progress: Progress
    callbacks: Sequence[events.Callback]
    folder: Path | None

    def __post_init__(self) -> None:
        self.tally = Tally(self.strategy, self.progress.train_sums)
        self.asked_to_stop = False

    def execute(self) -> dict[str, float]:
        """Train to the end. Returns the validation metrics of the best weights, and loads those."""
        progress, devices = self.progress, tuple(self.strategy.devices)
        total_steps = self.settings.total_steps(self.feed.length())
        start = events.RunStart(devices, progress.step, total_steps, self._history(), self.folder)
        for callback in self.callbacks:
            callback.on_run_start(start)
        metrics: dict[str, float] = {}
        reason, best_step = "error", None
        try:
            with Signals() as signals:
                ending = self._train(signals)
            if progress.scores:
                best_step, metrics = self.snapshots.restore_best()
            reason = ending
        except (Interrupted, KeyboardInterrupt):
            reason = "signal"
            raise
        finally:
            for callback in self.callbacks:
                callback.on_run_end(
                    events.RunEnd(progress.step, reason, best_step, self._history())
                )
        return metrics

    def _train(self, signals: Signals) -> str:
        settings, progress = self.settings, self.progress
        every, save_every = settings.eval_every, settings.checkpoint_every
        reason = progress.limit_reached(settings)
        while reason is None:
            batches = self.feed.take(settings.accumulate)
            if batches:
                self._step(batches)
            if epoch_ended := len(batches) < settings.accumulate:
                progress.epoch += 1

            is_due = bool(batches) and progress.step % every == 0 if every else epoch_ended
            is_best = is_due and self._evaluate(is_regular=True)
            stop = self.strategy.highest(signals.received or _ASKED * self.asked_to_stop)
            reason = progress.limit_reached(settings) or ("callback" if stop == _ASKED else None)
            if reason and not is_due:
                is_best = self._evaluate(is_regular=False)

            is_timed = save_every and batches and progress.step % save_every == 0
            if is_due or is_timed or reason or stop:
                self._check_loss()
                self.snapshots.save(progress, is_best)
            if stop > _ASKED:
                raise Interrupted(stop)
        return reason

    def _step(self, batches: list[Any]) -> None:
        progress = self.progress
        lr = self.updater.optimizer.param_groups[0]["lr"]
        loss_sum, count = self.updater.step(batches, self.tally)
        progress.step += 1
        if progress.step % CHECK_EVERY == 0:
            self._check_loss()
        if self.callbacks:
            event = events.Step(progress.step, progress.epoch, lr, loss_sum, count)
            for callback in self.callbacks:
                self.asked_to_stop |= callback.on_step(event) is True

    def _check_loss(self) -> None:
        self.tally.settle()
        require_finite_loss(self.tally.sums.get("loss", 0.0), self.progress.step)

    def _evaluate(self, is_regular: bool) -> bool:
        """Add a row to the history, unless this step has one. True for new best weights."""
        progress = self.progress
        if progress.evaluated_step == progress.step:
            if is_regular and progress.scores and not progress.scores[-1][1]:
                self._count(progress.scores.pop()[0], True)  # A continued run's closing one.
            return False
        self._check_loss()
        row: dict[str, float] = {"step": progress.step, "epoch": progress.epoch}
        row["lr"] = float(self.updater.optimizer.param_groups[0]["lr"])
        row |= {f"train_{name}": mean for name, mean in self.tally.take_means().items()}
        metrics: dict[str, float] = {}
        is_best = True  # With nothing to judge by, the latest weights are the best.
        if self.val is not None:
            metrics, higher_is_better = evaluate(self.strategy, self.val)
            require_finite_loss(metrics["loss"], progress.step, "validation")
            row |= {f"val_{name}": value for name, value in metrics.items()}
            is_best = self._count(self._score(metrics, higher_is_better), is_regular)
        progress.history.append(row)
        views = MappingProxyType(metrics), MappingProxyType(row)
        event = events.Evaluation(progress.step, progress.epoch, *views, is_best)
        for callback in self.callbacks:
            self.asked_to_stop |= callback.on_evaluation(event) is True
        return is_best

    def _score(self, metrics: dict[str, float], higher_is_better: dict[str, Any]) -> float:
        """The monitored metric, signed so that lower is better."""
        name, direction = self.settings.monitor.removeprefix("val_"), self.settings.direction
        if name not in metrics:
            raise ConfigError(f"trainer.monitor={name} is not a metric. {suggest(name, metrics)}")
        if direction is None and higher_is_better.get(name) is None:
            raise ConfigError(f"trainer.monitor={name} needs trainer.direction: min or max")
        direction = direction or ("max" if higher_is_better[name] else "min")
        if (monitor := f"{direction} {name}") != self.progress.monitor:
            self.progress.monitor, self.progress.scores = monitor, []  # Old scores do not compare.
        return -metrics[name] if direction == "max" else metrics[name]

    def _count(self, score: float, is_regular: bool) -> bool:
        if is_regular and self.updater.follows_metric:
            self.updater.follow(score, str(self.progress.monitor).split()[0])
        return self.progress.record(score, is_regular)

    def _history(self) -> tuple[events.Metrics, ...]:
        return tuple(map(MappingProxyType, self.progress.history))
