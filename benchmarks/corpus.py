"""Times `prepare` on 60 and 600 MB of text: python benchmarks/corpus.py FOLDER_OF_SHARDS jsonl|csv|txt|sentences

On two EPYC cores, one epoch of 600 MB of Wikipedia at d12's settings, with the tokenizer cached, took 42 to 50 s, or
128 s as sentences. Memory peaked at 509 MB or less, under a tenth more than for 60 MB.
"""

import csv
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq


def documents(folder: Path, size: int, lines: bool) -> Iterator[str]:
    """The shards' text over and over, numbered so that no two documents are alike."""

    def texts() -> Iterator[str]:
        for path in itertools.cycle(sorted(folder.glob("shard_*.parquet"))):
            for text in pq.read_table(path)["text"].to_pylist():
                yield from text.split(". ") if lines else [text]

    for number, text in enumerate(texts()):
        yield (text := f"{number} {text}")
        if (size := size - len(text.encode())) <= 0:
            return


def write(path: Path, texts: Iterator[str]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows(itertools.chain([("id", "text")], enumerate(texts)))
        elif path.suffix == ".txt":
            file.writelines(f"{text}\n\n" for text in texts)
        else:
            file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)


def prepare(path: Path, steps: int) -> tuple[dict[str, Any], float, float]:
    """The result, seconds, and peak memory in MB."""
    command = [sys.executable, "-m", "nanochat", "prepare", "--json", f"--data={path}", f"--num-iterations={steps}"]
    began, process = time.perf_counter(), subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    peak = os.wait4(process.pid, 0)[2].ru_maxrss
    return json.loads(process.communicate()[0]), time.perf_counter() - began, peak / 1024


def main(folder: Path, kind: str, scratch: Path) -> None:
    os.environ["NANOCHAT_HOME"] = str(home := scratch / "home")
    for megabytes in (60, 600):
        path = scratch / f"text.{'jsonl' if kind == 'sentences' else kind}"
        write(path, documents(folder, megabytes * 10**6, kind == "sentences"))
        first, seconds, peak = prepare(path, 1)
        print(f"{kind}, {megabytes} MB, reading and training the tokenizer: {seconds:.1f} s, {peak:.0f} MB")
        for cache in home.iterdir():
            if cache.is_dir() and cache.name != "tokenizers":
                shutil.rmtree(cache)
        result, seconds, peak = prepare(path, round(1 / first["epochs"]))
        print(
            f"{kind}, {megabytes} MB, all but the tokenizer: {seconds:.1f} s, {peak:.0f} MB, "
            f"{result['corpus_documents']:,} documents, {result['epochs']} epochs",
            flush=True,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), sys.argv[2], Path(scratch))
