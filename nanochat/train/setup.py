"""Builds the train state, measuring wherever there is a choice. `train` and `bench` both start here."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict

import torch

from nanochat.config import AUTO, Experiment
from nanochat.device.compile_cache import CompileCache
from nanochat.device.runtime import Runtime, configure_torch, synchronize
from nanochat.model.attention import sdpa
from nanochat.model.gpt import GPT, ModelConfig
from nanochat.model.kernels.choice import Kernels, choose_kernels
from nanochat.model.kernels.trial import Trials
from nanochat.model.kernels.worker import Worker
from nanochat.model.seeding import seeded
from nanochat.optim import Optimizer
from nanochat.plan import Plan, model_config, rates_at
from nanochat.store.records import Choices
from nanochat.train.passes import Passes, micro_batch_rows
from nanochat.train.randomness import require_steady_evaluation
from nanochat.train.step import TrainState, train_step

AUTO_BATCH_TOKENS = {"cuda": 2**17, "mps": 2**13, "cpu": 2**12}  # more than this gains no speed
FP8_MUST_GAIN = 1.02  # its rounding is not worth a gain that may be noise
FP8_TRIAL_STEPS = 3


def rows_per_pass(experiment: Experiment, plan: Plan, runtime: Runtime) -> int:
    device_batch = runtime.device_batch_size
    if device_batch == AUTO:
        device_batch = _auto_device_batch(model_config(experiment), plan, runtime)
    return micro_batch_rows(_own_rows(experiment, plan, runtime), device_batch)


def _own_rows(experiment: Experiment, plan: Plan, runtime: Runtime) -> int:
    step_rows = range(plan.total_batch_size // experiment.max_seq_len)
    return len(step_rows[runtime.ranks.share_of(len(step_rows))])


def kernels_for(experiment: Experiment, plan: Plan, runtime: Runtime, again: bool = False) -> Kernels:
    """For a command that has nothing to do meanwhile. `train` has `warmup.py`."""
    config = model_config(experiment)
    CompileCache(None, runtime, asdict(config)).activate()
    with closing(Worker()) as worker:
        return choose_kernels(Trials(config, runtime, rows_per_pass(experiment, plan, runtime), worker, again))


def new_state(
    experiment: Experiment, plan: Plan, runtime: Runtime, kernels: Kernels | None = None, model_seed: int | None = None
) -> tuple[TrainState, Choices]:
    """The state at step 0, and a description of every choice made."""
    configure_torch(runtime)
    kernels, rows = kernels or kernels_for(experiment, plan, runtime), rows_per_pass(experiment, plan, runtime)
    with seeded(experiment.seed if model_seed is None else model_seed):
        model = GPT(model_config(experiment))
    require_steady_evaluation(model.place(runtime.device, runtime.dtype, sdpa))
    optimizer = Optimizer(model, experiment, plan.batch_lr_scale, runtime.ranks)
    if runtime.compile:
        model.compile_regions()
        optimizer.compile()
    passes = Passes(model, rows, runtime.cuda_graphs, (experiment.seed, runtime.ranks.rank))
    state = TrainState(model, optimizer, passes, runtime.compile)

    choices = runtime.describe()
    choices["reasons"]["attention"] = (
        "the first that is right and faster" if runtime.attention == "auto" else "as asked"
    )
    choices |= state.use(kernels, bool(runtime.fp8)) | {"fp8": runtime.fp8}
    return state, choices | {"micro_batch_rows": rows, "accumulation": -(-_own_rows(experiment, plan, runtime) // rows)}


def settle_fp8(
    state: TrainState,
    choices: Choices,
    experiment: Experiment,
    plan: Plan,
    check_stop: Callable[[], None] = lambda: None,
) -> None:
    """For `--fp8 auto`: time whole steps both ways on all ranks together, then put the state back to step 0."""
    if state.ranks.from_leader(choices["fp8"]) is not None:
        return
    initial = {
        file: {name: t.to("cpu", copy=True) for name, t in named.items()} for file, named in state.tensors().items()
    }
    seconds = {}
    for on in (False, True):
        with state.ranks.together():
            check_stop()
        state.use(state.kernels, on)
        seconds[on] = state.ranks.from_leader(_seconds_per_step(state, experiment, plan))
    tensors = state.tensors()
    for file, named in tensors.items():
        for name, tensor in named.items():
            tensor.copy_(initial[file][name])
    state.adopt(tensors, 0)

    choices |= state.use(state.kernels, seconds[False] / seconds[True] >= FP8_MUST_GAIN)
    choices["reasons"]["fp8"] = f"a step took {seconds[True]:.3f} s with it and {seconds[False]:.3f} s without"


def _seconds_per_step(state: TrainState, experiment: Experiment, plan: Plan) -> float:
    rows, device = plan.total_batch_size // experiment.max_seq_len, state.model.device
    tokens = torch.randint(experiment.vocab_size, (rows, experiment.max_seq_len))[state.ranks.share_of(rows)].to(device)
    times = []
    for _ in range(FP8_TRIAL_STEPS):  # the first compiles
        began = time.perf_counter()
        train_step(state, tokens, tokens, rates_at(0, experiment, plan))
        synchronize(device)
        times.append(time.perf_counter() - began)
    return min(times)


def _auto_device_batch(config: ModelConfig, plan: Plan, runtime: Runtime) -> int:
    """A first guess. If it is too high, running out of memory halves it, at the price of compiling again."""
    tokens = AUTO_BATCH_TOKENS[runtime.device.type]
    if runtime.device.type == "cuda":
        state = 12 * (plan.total_params - plan.ngram_params) + 4 * plan.ngram_params
        spare = 0.9 * torch.cuda.mem_get_info(runtime.device)[0] - state - 4e9  # the last for evaluation's logits
        logits = config.vocab_size * (1 if runtime.fp8 is False else 2)
        values_kept_per_token = config.depth * config.width * (20 if runtime.compile else 40) + logits
        tokens = min(tokens, int(spare / (values_kept_per_token * runtime.dtype.itemsize)))
    return 1 << (max(tokens // config.context, 1).bit_length() - 1)
