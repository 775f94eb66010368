"""Weights & Biases as one more view of the journal."""

import importlib.util
from typing import Any

from nanochat.config import home
from nanochat.errors import UserError
from nanochat.results.core_results import core_metrics, leading_result
from nanochat.results.series import new_points
from nanochat.results.summary import run_status
from nanochat.store.history import History
from nanochat.tracking.mlflow.fields import params_of

MARKS = "nanochat_logged"  # the last step logged for each metric, kept in the W&B run's summary


class WandbView:
    """WANDB_PROJECT, WANDB_MODE and the rest of its environment apply."""

    def __init__(self) -> None:
        if importlib.util.find_spec("wandb") is None:
            raise UserError('--wandb needs the package: pip install ".[wandb]" in the checkout.')
        self._run: Any = None
        self._logged: dict[str, int] = {}

    def sync(self, history: History, last: bool) -> None:
        import wandb

        if self._run is None:
            settings = wandb.Settings(console="off", silent=True, save_code=False, x_disable_meta=True)
            id, name, config = history.record["id"], history.record["name"], params_of(history)
            self._run = wandb.init(id=id, name=name, config=config, resume="allow", dir=home(), settings=settings)
            self._run.define_metric("*", step_metric="step")
            self._logged = dict(self._run.summary.get(MARKS) or {})
        by_step: dict[int, dict[str, float]] = {}
        for point in new_points(history, self._logged):
            by_step.setdefault(point.step, {})[point.name] = point.value
            self._logged[point.name] = point.step
        for step, values in sorted(by_step.items()):
            self._run.log({"step": step, **values})
        core, status = leading_result(history), run_status(history)
        self._run.summary.update({MARKS: self._logged, "status": status, **(core_metrics(core) if core else {})})
        if last:
            self._run.finish(exit_code=int(status != "finished"))
