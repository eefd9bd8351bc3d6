"""Many steps of a linear model in one call of the back end, with no Python between them."""

import logging
import time
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.backends import Plan, backend_for
from trainer.loop.faults import require_finite_loss
from trainer.loop.feed import Feed
from trainer.loop.settings import Settings
from trainer.loop.step import eligibility
from trainer.loop.step.optimization import Optimization
from trainer.loop.tally import Tally
from trainer.sparse import SparseRows
from trainer.sparse.sources import as_stored
from trainer.tables.product import require_matching

log = logging.getLogger("trainer")
_SECONDS = 0.25  # For a call, as signals and the progress bar wait for its end.
_MOST_STEPS = 1024


class CompiledSteps:
    """They round differently from general steps, so a run keeps the path that it began on."""

    def __init__(
        self, train: Feed, settings: Settings, optimization: Optimization, obstacle: str | None
    ) -> None:
        """`obstacle` is one that lasts for the whole run."""
        self.train, self.settings, self.optimization = train, settings, optimization
        self._lasting = obstacle
        self.is_chosen = False
        self.steps_per_call = 1

    def choose(self, watcher: str | None) -> None:
        """For a new run. `watcher` names a callback that has to hear of every step."""
        if not eligibility.is_linear_on_cpu(self.train):
            return
        obstacle = f"{watcher} has an on_step" if watcher else self._obstacle()
        if obstacle:
            log.info(f"Steps are taken one at a time and not compiled, as {obstacle}.")
        self.is_chosen = self.train.is_by_rows = obstacle is None

    def are_possible(self) -> bool:
        """Asked before each call, since a callback may have added a hook or frozen the bias."""
        return self.train.is_by_rows and self._obstacle() is None

    def _obstacle(self) -> str | None:
        return self._lasting or eligibility.obstacle(self.train, self.settings, self.optimization)

    def run(self, batches: list[np.ndarray], tally: Tally) -> tuple[float, Tensor, int]:
        """A step for each array of row numbers. Returns the last one's rate, loss and count."""
        began = time.perf_counter()
        module: Any = self.train.strategy.module
        model, dataset = module.model, self.train.loader.dataset
        model.require_width(dataset.shape[1])
        require_matching(dataset.shape[1], model.weight)
        rows = np.concatenate(batches)
        if dataset.rows is not None:
            rows = dataset.rows[rows]
        outputs = model.weight.new_empty(()).expand(len(rows), model.weight.shape[1])
        loss = module.task.describe_loss(outputs, _targets(dataset.stored_targets, rows))

        first_step = self.optimization.steps + 1
        plans, lr = self._plan(len(batches))
        loss_sums = backend_for(model.weight).train_linear(
            as_stored(dataset.features, model.weight.device),
            rows,
            len(batches[0]),
            loss,
            plans[model.weight],
            plans.get(model.bias),
        )
        for step, loss_sum in enumerate(loss_sums, start=first_step):
            require_finite_loss(loss_sum, step)
        tally.add(sum(loss_sums), len(rows), None)

        fitting = int(len(batches) * _SECONDS / (time.perf_counter() - began))
        self.steps_per_call = min(max(fitting, 1), _MOST_STEPS)
        return lr, model.weight.new_tensor(loss_sums[-1]), len(batches[-1])

    def _plan(self, steps: int) -> tuple[dict[Tensor, Plan], float]:
        """Run the optimizer's counts and the schedule ahead. Also returns the last step's rate."""
        optimization = self.optimization
        optimizer: Any = optimization.optimizer
        plans = {}
        for parameter in optimization.parameters:
            parameter.grad = None
            plans[parameter] = Plan([], [parameter])
        optimizer.step()  # It changes nothing, but a scheduler warns if it is never called.
        for _ in range(steps):
            lr = optimization.lr
            optimizer.plan_step(plans)
            optimization.count_step()
        return plans, lr

    def state_dict(self) -> bool:
        return self.is_chosen

    def load_state_dict(self, is_chosen: bool) -> None:
        self.is_chosen = is_chosen
        if is_chosen and eligibility.is_linear_on_cpu(self.train):
            self.train.is_by_rows = eligibility.obstacle_in_loader(self.train.loader) is None


def _targets(stored: np.ndarray | SparseRows, rows: np.ndarray) -> Tensor:
    targets = stored[rows]
    is_sparse = isinstance(targets, SparseRows)
    return torch.from_numpy(targets.to_scipy().toarray() if is_sparse else targets)
