"""Times packing and the loader: python benchmarks/data.py FOLDER_OF_SHARDS"""

import os
import shutil
import sys
import tempfile
import time

import torch

from nanochat.config import Experiment, home
from nanochat.data.loader import Loader
from nanochat.data.prepare import prepare
from nanochat.data.sources import find_source
from nanochat.plan import make_plan


def main(folder: str) -> None:
    experiment = Experiment(data=folder, num_iterations=40, eval_tokens=2048)
    plan = make_plan(experiment)
    source = find_source(experiment, plan.tokens)
    prepare(source, experiment, plan)  # trains the tokenizer
    for _ in range(3):
        shutil.rmtree(home() / "rows")
        began = time.perf_counter()
        rows = prepare(source, experiment, plan).train
        print(f"prepare: {rows.source_tokens / (time.perf_counter() - began) / 1e6:.1f}M source tokens/s")
    for _ in range(3):
        loader = Loader(rows.tokens, plan.total_batch_size // experiment.max_seq_len, torch.device("cpu"))
        began = time.perf_counter()
        tokens = sum(loader.batch(step)[0].numel() for step in range(plan.num_iterations))
        print(f"loader: {tokens / (time.perf_counter() - began) / 1e6:.0f}M tokens/s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["NANOCHAT_HOME"]:
        main(sys.argv[1])
