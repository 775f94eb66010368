"""Times commands on a store of 500 copies of a finished run: python benchmarks/many_runs.py RUN_FOLDER

On two busy EPYC cores, with a 60-step run and MLflow on SQLite, `runs` took 4.7 s and then 1.3 s, `compare` 3.5 s,
and `sync` 193 s and then 11.5 s.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from nanochat.store.records import sealed, unsealed

RUNS = 500


def main(original: Path, work: Path) -> None:
    for index in range(RUNS):
        folder = work / "runs" / f"run{index}"
        shutil.copytree(original, folder, ignore=shutil.ignore_patterns("checkpoints", "report"))
        record = unsealed(json.loads((folder / "run.json").read_text()))
        record |= {"name": folder.name, "id": uuid.uuid4().hex}
        record["experiment"] |= {"seed": index % 5, "matrix_lr": (1 + index // 5) / 1000}
        (folder / "run.json").write_text(json.dumps(sealed(record)))
    environment = os.environ | {"NANOCHAT_HOME": str(work), "MLFLOW_TRACKING_URI": f"sqlite:///{work}/mlflow.db"}
    for command in ("runs", "runs", "compare", "sync", "sync"):
        began = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "nanochat", command], env=environment, cwd=work, check=True, capture_output=True
        )
        print(f"{command}: {time.perf_counter() - began:.1f} s", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]), Path(temporary))
