"""Times preparing N and 10 N conversations: python benchmarks/conversations.py FOLDER_OF_SHARDS N CHARACTERS_IN_EACH

On two EPYC cores, 100,000 conversations of 1,000 characters took 28 s and 429 MB, and 10,000 took 2.8 s and 427 MB.
A second core gains nothing, since over half of the work is Python code.
"""

import itertools
import json
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pyarrow.parquet as pq

from nanochat.config import Finetuning, usable_cores
from nanochat.data.cache import Cache, no_progress
from nanochat.data.chat.rows import prepare_chat
from nanochat.data.chat.sources import find_conversations
from nanochat.text.tokenizer import Tokenizer


def write(shards: Path, scratch: Path, counts: list[int], chars: int) -> None:
    """A tokenizer, and conversations of four turns that are cut from the first shard's text."""
    texts = pq.read_table(min(shards.glob("shard_*.parquet")))["text"].to_pylist()
    (scratch / "tokenizer.json").write_bytes(Tokenizer.train(texts, 8192).to_json())
    text, size = " ".join(texts), chars // 4
    turns = (text[start : start + size] for start in itertools.cycle(range(0, len(text) - size, size)))
    for count in counts:
        with (scratch / f"{count}.jsonl").open("w") as file:
            for _ in range(count):
                messages = [{"role": role, "content": next(turns)} for role in ("user", "assistant") * 2]
                file.write(json.dumps({"messages": messages}) + "\n")


def measure(scratch: Path, count: int) -> str:
    def peak_mb() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024

    tokenizer = Tokenizer.from_json((scratch / "tokenizer.json").read_bytes())
    at_start, wall, cpu = peak_mb(), time.perf_counter(), time.process_time()
    source = find_conversations(Finetuning("base", str(scratch / f"{count}.jsonl")))
    data = prepare_chat(source, tokenizer, 2048, Cache(), no_progress)
    return (
        f"{count:,} conversations, {data.train.source_tokens:,} tokens, {usable_cores()} core(s): "
        f"{time.perf_counter() - wall:.1f} s, {time.process_time() - cpu:.1f} CPU s, "
        f"peak {peak_mb():.0f} MB, of which {at_start:.0f} MB at the start"
    )


def main(shards: Path, count: int, chars: int, scratch: Path) -> None:
    os.environ["NANOCHAT_HOME"] = str(scratch / "home")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:  # so that each has its own peak
        pool.submit(write, shards, scratch, [count, 10 * count], chars).result()
        for each in (count, 10 * count):
            print(pool.submit(measure, scratch, each).result(), flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), Path(folder))
