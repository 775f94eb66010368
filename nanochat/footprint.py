"""Estimates the memory and disk that a run needs, so that what cannot fit is refused before it starts."""

import resource
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from nanochat.config import NEVER, Experiment, first_step, home
from nanochat.data.corpus import CorpusSplit
from nanochat.data.sources import Source
from nanochat.device.runtime import Runtime
from nanochat.errors import UserError
from nanochat.model.ngrams import MOST_COLUMNS
from nanochat.plan import Plan, make_plan, model_config
from nanochat.store.storage import LocalStore, Store, free_bytes

# Bytes a parameter with 16-bit and with 32-bit tables. They are on the low side, so that what fits is not refused.
CHECKPOINT_BYTES = {2: 7, 4: 10}
GRADIENT_BYTES = {2: 2.5, 4: 4}
VALUES_KEPT = 20  # for the backward pass, for each token, layer and channel
_OVERRULE = "If the estimate is wrong, pass --check-fit 0."


def checkpoint_bytes(plan: Plan, itemsize: int = 2) -> int:
    return CHECKPOINT_BYTES[itemsize] * (plan.total_params - plan.ngram_params) + _ngram_bytes(plan, itemsize)


def _ngram_bytes(plan: Plan, itemsize: int) -> int:
    """They have no gradient, and one moment for each row."""
    return plan.ngram_params * itemsize + plan.ngram_params // MOST_COLUMNS * 4


def device_bytes(experiment: Experiment, plan: Plan, itemsize: int = 2, ranks: int = 1) -> float:
    """On each device, with the least batch of one row. Ranks share the optimizer's half of the state."""
    each = CHECKPOINT_BYTES[itemsize] * (1 + 1 / ranks) / 2 + GRADIENT_BYTES[itemsize]
    state = each * (plan.total_params - plan.ngram_params) + _ngram_bytes(plan, itemsize)
    return state + VALUES_KEPT * experiment.max_seq_len * experiment.depth * plan.model_dim * itemsize


def check_memory(experiment: Experiment, plan: Plan, runtime: Runtime) -> None:
    itemsize, on_gpu = runtime.table_itemsize, runtime.device.type == "cuda"

    def on_device(experiment: Experiment, plan: Plan) -> float:
        return device_bytes(experiment, plan, itemsize, runtime.ranks.size)

    def on_host(experiment: Experiment, plan: Plan) -> float:
        """A checkpoint's copy, and on a CPU all else too, with the mask of the windowed layers."""
        config = model_config(experiment)
        mask = 8 * config.window(0) ** 2 * (config.window(0) < config.context)
        return checkpoint_bytes(plan, itemsize) + (0 if on_gpu else on_device(experiment, plan) + mask)

    if on_gpu:
        check_fits(experiment, plan, on_device, torch.cuda.mem_get_info(runtime.device)[1], "the GPU")
    check_fits(experiment, plan, on_host, _host_memory(), "this machine")


def check_fits(
    experiment: Experiment, plan: Plan, needs: Callable[[Experiment, Plan], float], room: float, where: str
) -> None:
    if (needed := needs(experiment, plan)) <= room:
        return
    smaller = replace(experiment, max_seq_len=min(experiment.max_seq_len, Experiment().max_seq_len))
    smaller = replace(smaller, total_batch_size=smaller.max_seq_len, num_iterations=1)
    # Weights grow with the cube of the depth, and this is only a suggestion.
    while (ratio := needs(smaller, make_plan(smaller)) / room) > 1 and smaller.depth > 2:
        smaller = replace(smaller, depth=max(min(int(smaller.depth / ratio ** (1 / 3)), smaller.depth - 1), 2))
    remedy = f"--depth {smaller.depth} with --max-seq-len {smaller.max_seq_len} would fit"
    raise UserError(
        f"This run needs at least {_gb(needed)} of memory, and {where} has {_gb(room)}. "
        f"{remedy if ratio <= 1 else 'Lower --aspect-ratio, --vocab-size or --ngram-rows'}. {_OVERRULE}"
    )


def disk_bytes(experiment: Experiment, plan: Plan, source: Source) -> float:
    """For the text and its rows, less what is here already."""
    validation = 0 if isinstance(source.validation, CorpusSplit) else experiment.eval_tokens
    rows = (2 if experiment.vocab_size <= 2**16 else 4) * (plan.tokens + validation)
    longest_cached = max(LocalStore(home()).sizes("rows").values(), default=0)
    return (rows if rows > 2 * longest_cached else 0) + source.train.missing_bytes() + source.validation.missing_bytes()


def check_disk(
    experiment: Experiment, plan: Plan, source: object, store: Store | None = None, folder: str = "", keep: int = NEVER
) -> None:
    """`store` and `folder` are where the checkpoints go, if there are any. One stays every `keep` steps."""
    data = disk_bytes(experiment, plan, source) if isinstance(source, Source) else 0
    if data > (free := free_bytes(home())):
        steps = int(plan.num_iterations * (0.5 * free / data))
        raise UserError(
            f"This run's text and packed rows need about {_gb(data)} of disk, and {home()} has {_gb(free)} free. "
            f"Set NANOCHAT_HOME to a larger disk, or use less: --num-iterations {steps} would fit, with "
            f"--eval-tokens and --num-data-shards to match. {_OVERRULE}"
        )
    if isinstance(store, LocalStore):
        count = 2 + max((plan.num_iterations - first_step(experiment) - 1) // keep, 0)
        needed = count * checkpoint_bytes(plan) - sum(store.sizes(f"{folder}/checkpoints").values())
        if needed > (free := free_bytes(store.root)):
            raise UserError(
                f"This run needs {_gb(needed)} more of disk, to hold {count} checkpoints, and "
                f"{store.uri} has {_gb(free)} free. Free some, give another --store, or lower --depth. {_OVERRULE}"
            )


def _host_memory() -> float:
    """The least of what the machine, its container and this process's limits allow."""
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    used = psutil.Process().memory_info()
    for kind, taken in ((resource.RLIMIT_AS, used.vms), (resource.RLIMIT_DATA, used.rss)):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            limits.append(max(limit - taken, 1))
    return float(min(limits))


def _gb(size: float) -> str:
    return f"{size / 1e9:.3g} GB" if not 1e12 <= size < 1e18 else f"{size / 1e9:,.0f} GB"
