"""`make test-gpu`: all that needs a GPU, in three steps of under ten minutes that share the compile cache."""

import argparse
import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
STEP_S = 570
FAST = "bench, fast recipe"
D12_STEPS, FAST_STEPS = 2205, 1550
PYTEST = ["-m", "pytest", "--noconftest", "-p", "no:cacheprovider", "-v", "-s", "--tb=short", "tests/gpu/test_gpu.py"]


class Part(NamedTuple):
    name: str
    reserved_s: float  # what earlier parts must leave it. It may also use whatever later parts have not reserved
    command: list[str]


def parts_of(step, settings, upstream, out):
    bench = ["-m", "nanochat", "bench", "--json", "--steps", "5", "--variants", "0", *settings]
    if step == 1:  # Is it right?
        return [
            Part("doctor", 0, ["-m", "nanochat", "doctor", *settings]),
            Part("gradients", 90, [*PYTEST, "-k", "test_d12_gradients"]),
            Part("train, 60 steps", 200, [*PYTEST, "-k", "test_d12_trains"]),
        ]
    if step == 2:  # Which candidates win?
        return [
            Part("kernels", 0, ["-m", "nanochat", "bench", "--steps", "3", *settings]),
            Part("decoding", 50, ["benchmarks/decoding.py", *settings]),
            Part("other paths", 170, [*PYTEST, "-k", "not test_d12"]),
        ]
    return [  # How fast is it?
        Part("bench", 0, [*bench, "--profile", str(out / "trace.json.gz")]),
        *(
            [Part("upstream", 170, ["benchmarks/upstream_step.py", upstream, "--device-batch-size", "32", *settings])]
            if upstream
            else []
        ),
        Part(FAST, 120, [*bench, "--recipe", "fast"]),
        Part("bench, FP8", 0, [*bench, "--fp8", "1"]),
        Part("bench, device batch 32", 0, [*bench, "--device-batch-size", "32"]),
    ]


def run_part(part, seconds, log):
    """Its outcome, with the figures on its last line of JSON, if it printed any."""

    def say(text):
        for stream in (sys.stdout, log):
            print(text.replace(str(Path.home()), "~"), end="", file=stream, flush=True)

    def end():
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    say(f"\n$ python {shlex.join(part.command)}\n")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    process = subprocess.Popen([sys.executable, *part.command], cwd=ROOT, start_new_session=True, **pipes)
    began, timer, figures = time.monotonic(), threading.Timer(seconds, end), {}
    timer.start()
    try:
        for line in process.stdout:
            say(line)
            if line.startswith('{"'):
                with contextlib.suppress(ValueError):
                    figures = json.loads(line)
        code, took = process.wait(), time.monotonic() - began
    finally:
        timer.cancel()
        end()
    outcome = "passed" if code == 0 else f"stopped at its limit of {seconds:.0f} s" if took >= seconds else "FAILED"
    say(f"{part.name}: {outcome}, in {took:.0f} s\n")
    return {"outcome": outcome, "seconds": round(took), "figures": figures}


def run_step(number, parts, out, seconds=STEP_S):
    """Each part's result is on disk before the next begins. True if all passed."""
    deadline, path = time.monotonic() + seconds, out / "results.json"
    results = json.loads(path.read_text()) if path.exists() else {}
    own = results[str(number)] = {}
    with (out / f"step{number}.log").open("w") as log:
        print(machine(), file=log)
        for index, part in enumerate(parts):
            limit = deadline - time.monotonic() - sum(later.reserved_s for later in parts[index + 1 :])
            own[part.name] = run_part(part, max(limit, 1), log)
            path.write_text(json.dumps(results, indent=1, sort_keys=True).replace(str(Path.home()), "~"))
    return all(each["outcome"] == "passed" for each in own.values())


def machine():
    card = "nvidia-smi --query-gpu=name,driver_version,memory.total,power.limit --format=csv,noheader"
    return subprocess.run(f"date -u; git rev-parse HEAD; {card}", shell=True, capture_output=True, text=True).stdout


def report(results):
    lines, rows = [], [["", "step", "MFU", "peak memory", "attention", "fused kernels", "d12, projected"]]
    for step, parts in sorted(results.items()):
        for name, result in parts.items():
            lines.append(f"step {step}, {name}: {result['outcome']}, in {result['seconds']} s")
            if step_s := (figures := result["figures"]).get("step_s"):
                mfu, chosen = f"{figures['mfu']:.1%}" if figures["mfu"] else "unknown", figures["runtime"]
                measured = [f"{step_s:.3f} s", mfu, f"{figures['peak_memory_gb']:.1f} GB"]
                projected = f"{step_s * (FAST_STEPS if name == FAST else D12_STEPS) / 60:.1f} min of steps"
                rows.append([name, *measured, chosen["attention"], chosen["kernels"], projected])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    return "\n".join([*lines, "", *(table if rows[1:] else ["No step has been timed yet; steps 1 and 3 do that."]), ""])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", nargs="+", type=int, choices=(1, 2, 3), default=[1, 2, 3])
    parser.add_argument("--out", type=lambda text: Path(text).expanduser().resolve(), default="gpu-report")
    parser.add_argument("--upstream", default="", help="a checkout of karpathy/nanochat to time beside ours")
    parser.add_argument("--settings", default="", help="more flags, such as --data FOLDER")
    arguments = parser.parse_args()
    settings = ["--preset", "h100_d12", "--tracking", "0", "--nproc", "1", "--num-data-shards", "2"]
    settings += shlex.split(arguments.settings)
    os.environ.update(PYTHONPATH=str(ROOT), PYTHONUNBUFFERED="1", NANOCHAT_STORE="", GPU_SETTINGS=shlex.join(settings))

    if arguments.upstream and not Path(ROOT, arguments.upstream, "nanochat/gpt.py").exists():
        parser.error(f"UPSTREAM={arguments.upstream} is not a checkout of karpathy/nanochat. Give its folder.")
    if code := subprocess.run([sys.executable, "tests/gpu/settings.py"], cwd=ROOT).returncode:
        return code
    out = arguments.out
    out.mkdir(parents=True, exist_ok=True)
    passed = [run_step(step, parts_of(step, settings, arguments.upstream, out), out) for step in arguments.steps]
    (out / "report.txt").write_text(text := machine() + report(json.loads((out / "results.json").read_text())))
    print(f"\nThe logs are in {out}.\n\n{text}", end="")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
