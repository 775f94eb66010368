"""Runs trials in a worker, within time limits, and keeps their results beside the compile cache."""

import importlib.metadata
import json
import logging
import time
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from nanochat.config import home
from nanochat.device.compile_cache import cache_folder
from nanochat.device.ranks import Ranks
from nanochat.device.runtime import Runtime, interpreting
from nanochat.model.gpt import ModelConfig
from nanochat.model.kernels.matching import Match
from nanochat.model.kernels.trial import Site, run_trial
from nanochat.model.kernels.worker import Worker, WorkerFailed
from nanochat.store.records import Trial, checked, sealed, unsealed
from nanochat.store.storage import LocalStore, fingerprint, json_bytes

MUST_GAIN = 1.03  # over the plain code, so that noise decides nothing
TRIAL_S, ALL_TRIALS_S = 180.0, 480.0  # compilation included
INTERPRETER_SLOWDOWN = 20

log = logging.getLogger(__name__)


class Referee:
    def __init__(self, config: ModelConfig, runtime: Runtime, rows: int, worker: Worker, again: bool = False) -> None:
        """With `again`, a kernel that was found wrong gets a new trial."""
        self.config, self.runtime, self.trials = config, runtime, list[Trial]()
        self._rows, self._worker, self._again = rows, worker, again
        self._patience = INTERPRETER_SLOWDOWN if interpreting() else 1
        self._deadline = time.monotonic() + ALL_TRIALS_S * self._patience

    def passes(self, kernel: str, match: Match, loaders: list[Any], timed: bool, method: str = "", **how: Any) -> bool:
        """`loaders` give the candidate and its rival, and `how` is where its runtime differs from the run's."""
        runtime = replace(self.runtime, ranks=Ranks(), fp8=how.pop("fp8", False), **how)  # the worker is no rank
        if runtime.device.type == "cuda":
            runtime = replace(runtime, device=torch.device("cuda", torch.cuda.current_device()))
        site = Site(self.config, runtime, self._rows, match, method)
        result = self._result(
            site, loaders[: 1 + timed], kernel, match.digest, self._rows, runtime.compile, runtime.fp8
        )
        if "problem" in result:
            log.warning("The %s kernel is passed over: %s", kernel, result["problem"])
        chosen = "problem" not in result and (not timed or result["ms"] * MUST_GAIN <= result["plain_ms"])
        self.trials.append({"kernel": kernel, "layers": match.layers, "chosen": chosen, **result})
        return chosen

    def _result(self, site: Site, loaders: list[Any], *about: Any) -> Trial:
        """Only a trial that ran to its end is kept. A crash or a delay may have been the machine's fault."""
        store, name = LocalStore(home()), fingerprint(about, len(loaders), interpreting(), _versions())
        key = f"{cache_folder(self.runtime, asdict(self.config))}/trials/{name}.json"
        with suppress(OSError, ValueError):
            kept = unsealed(checked(json.loads(store.read(key)), Trial, ["crc"]))
            if not (self._again and "problem" in kept):
                return kept | {"cached": True}
        if (left := self._deadline - time.monotonic()) <= 0:
            return {"problem": f"the trials had used up their {ALL_TRIALS_S:.0f} s, so the next attempt tries it"}
        try:
            result = self._worker.call(run_trial, site, *loaders, seconds=min(TRIAL_S * self._patience, left))
        except WorkerFailed as failure:
            return {"problem": str(failure)}
        store.write(key, json_bytes(sealed(result)))
        return result


def _versions() -> list[Any]:
    """Not gpt.py's: an edit there repeats only the trials of the parts that it changes."""
    here = Path(__file__).parent
    paths = [*sorted(here.glob("*.py")), here.parent / "attention.py", here.parent / "fp8.py"]
    packages = (importlib.metadata.distributions(name=name) for name in ("triton", "flash_attn", "flash_attn_3"))
    return [[path.read_text("utf-8") for path in paths], [each.version for found in packages for each in found]]
