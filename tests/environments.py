"""Python environments without this project in them, for lm-evaluation-harness, TRL and LangChain."""

import json
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import yaml

from nanochat.store.storage import fingerprint, locked
from tasks import jsonl

OURS = tuple(f"{name}=={version(name).split('+')[0]}" for name in ("torch", "transformers"))
HARNESS = ("lm-eval[hf,api]==0.4.13", *OURS)
TRAINERS = (*(Path(__file__).parents[1] / "examples/requirements.txt").read_text().split(), *OURS)
LANGCHAIN = ("langchain-openai==1.7.4",)


class Environment:
    """It takes minutes to make, so it stays in the temporary folder for the next run."""

    def __init__(self, *requirements):
        folder = Path(tempfile.gettempdir(), f"nanochat-test-environment-{fingerprint(sys.version, requirements)}")
        self.python = folder / "bin/python"
        folder.mkdir(exist_ok=True)
        with locked(folder):
            if not (folder / "installed").exists():
                subprocess.run([sys.executable, "-m", "venv", folder], check=True)
                self.run("-m", "pip", "install", "--quiet", "--no-compile", *requirements)
                (folder / "installed").touch()
        self.run("-P", "-c", "import importlib.util as u; assert not u.find_spec('nanochat')")

    @property
    def variables(self):
        path = f"{self.python.parent}{os.pathsep}{os.environ['PATH']}"
        return os.environ | {"PYTHONPATH": "", "PATH": path, "HF_HUB_OFFLINE": "1"}

    def run(self, *words):
        done = subprocess.run([self.python, *map(str, words)], env=self.variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    def lm_eval(self, model, model_args, rows, *options):
        """For rows of `query`, `choices` and `gold`: the accuracy, and each choice's log-likelihood after a space."""
        folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
        (folder / "rows.jsonl").write_bytes(jsonl(rows))
        task = {"task": "own", "dataset_path": "json", "dataset_kwargs": {"data_files": str(folder / "rows.jsonl")}}
        task |= {"test_split": "train", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
        task |= {"doc_to_text": "query", "doc_to_choice": "choices", "doc_to_target": "gold"}
        (folder / "own.yaml").write_text(yaml.safe_dump(task))
        self.run(
            *("-m", "lm_eval", "--model", model, "--model_args", model_args, "--tasks", folder / "own.yaml"),
            *("--log_samples", "--output_path", folder / "out", *options),
        )
        (results,), (samples,) = (list(folder.rglob(pattern)) for pattern in ("results_*.json", "samples_*.jsonl"))
        samples = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda sample: sample["doc_id"])
        accuracy = json.loads(results.read_text())["results"]["own"]["acc,none"]
        return accuracy, [[float(score) for score, _ in sample["filtered_resps"]] for sample in samples]
