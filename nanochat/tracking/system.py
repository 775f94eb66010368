"""Samples the machine's CPU, memory and GPUs into the journal, from a thread that no step waits for."""

import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

from nanochat.store.attempt import Attempt

FIRST_S, INTERVAL_S = 0.5, 10.0
_QUERY = "--query-gpu=index,utilization.gpu,memory.used,memory.total,power.draw,enforced.power.limit"


@contextmanager
def sampling(attempt: Attempt) -> Iterator[None]:
    """Only the leader has an attempt, so it is the first machine that is sampled."""

    def keep_sampling() -> None:
        psutil.cpu_percent()  # each call measures the time since the one before
        wait_s = FIRST_S
        while not ended.wait(wait_s):
            values, wait_s = sample(), INTERVAL_S
            if not ended.is_set():
                attempt.journal.append("heartbeat", system=values)  # which the watchdog does not take for progress

    ended = threading.Event()
    threading.Thread(target=keep_sampling, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def sample() -> dict[str, float]:
    """Under the names and in the units of MLflow's own monitor."""
    memory = psutil.virtual_memory()
    values = {
        "cpu_utilization_percentage": psutil.cpu_percent(),
        "system_memory_usage_megabytes": memory.used / 1e6,
        "system_memory_usage_percentage": 100 * memory.used / memory.total,
    }
    with suppress(OSError, ValueError, subprocess.SubprocessError):  # no GPU, or none that answers
        command = ["nvidia-smi", _QUERY, "--format=csv,noheader,nounits"]
        for line in subprocess.run(command, capture_output=True, text=True, timeout=5).stdout.splitlines():
            index, busy, used_mib, total_mib, watts, most_watts = map(_number, line.split(","))
            gpu = {
                "utilization_percentage": busy,
                "memory_usage_megabytes": used_mib and used_mib * 2**20 / 1e6,
                "memory_usage_percentage": _percentage(used_mib, total_mib),
                "power_usage_watts": watts,
                "power_usage_percentage": _percentage(watts, most_watts),
            }
            values |= {f"gpu_{index or 0:.0f}_{name}": value for name, value in gpu.items() if value is not None}
    return {name: round(value, 1) for name, value in values.items()}


def _number(text: str) -> float | None:
    """What a card cannot measure reads [N/A] or [Not Supported]."""
    return None if "[" in text else float(text)


def _percentage(part: float | None, whole: float | None) -> float | None:
    return 100 * part / whole if part is not None and whole else None
