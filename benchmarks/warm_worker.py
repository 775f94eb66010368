"""Seconds until a compiled run has taken its first step: from a cold start, and from the last step of the run before.

python benchmarks/warm_worker.py [flags of train]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from nanochat.store.run import Run
from nanochat.store.storage import LocalStore

SETTINGS = ["--preset=main", "--num-iterations=5", "--eval-tokens=4096", "--compile=1", *sys.argv[1:]]

with tempfile.TemporaryDirectory() as home:
    environment = os.environ | {"NANOCHAT_HOME": home, "MLFLOW_TRACKING_URI": f"sqlite:///{home}/mlflow.db"}

    def sweep(name: str, *axes: str) -> list[float]:
        began, command = time.time(), [sys.executable, "-m", "nanochat", "sweep", "--yes", "--json", f"--name={name}"]
        done = subprocess.run([*command, *axes, *SETTINGS], env=environment, stdout=subprocess.PIPE, check=True)
        waits = []
        for run in json.loads(done.stdout)["started"]:
            steps = list(Run(LocalStore(Path(home)), run).history().events("step"))
            waits.append(steps[0]["time"] - began)
            began = steps[-1]["time"]
        return waits

    cold, *warm = sweep("first", "--seeds=0,1", "--vary=matrix_lr=0.02,0.03")
    (cached,) = sweep("second", "--seeds=2")
    print(f"A cold start, with no rows and nothing compiled: {cold:.1f} s")
    print(f"A new process, with both on its disk: {cached:.1f} s")
    print(f"A warm worker, with the last run's save, evaluation and report: {', '.join(f'{s:.1f}' for s in warm)} s")
