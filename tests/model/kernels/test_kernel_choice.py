"""A fused kernel runs only where it matches the user's model, and a bad one costs its trial and no more."""

import ctypes
import os
import re
import shutil
import signal
import sys
import time
from contextlib import closing
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from helpers import ROOT, flags, sigterm_after, wait_for
from nanochat.config import Execution
from nanochat.device.runtime import choose_runtime
from nanochat.model import gpt, loss
from nanochat.model.fusable import plain_method
from nanochat.model.generate import greedy
from nanochat.model.gpt import ModelConfig
from nanochat.model.kernels import choice, matching, trial
from nanochat.model.kernels.choice import FUSIONS, Kernels
from nanochat.model.kernels.worker import Worker, WorkerFailed
from nanochat.train.passes import Passes

CONFIG = ModelConfig(2, 32, 2, 2, 32, 100, "SL")
ALL = ", ".join(FUSIONS)
RELU2, LINEAR = "F.relu(self.up(h)).square()", "F.linear(x, self.weight.to(x.dtype))"
SHORT = {"num_iterations": 2, "total_batch_size": 32, "eval_every": -1}

pytestmark = pytest.mark.usefixtures("interpreter")


def cpu_runtime(**settings):
    return choose_runtime(Execution(**{"device": "cpu", "dtype": "float32"} | settings), 0)


def runtime_of(summary):
    return summary["attempts"][-1]["runtime"]


def losses(history):
    return [event["loss"] for event in history.events("step")]


@pytest.fixture
def edit(monkeypatch):
    """Makes the model that of gpt.py with these replacements."""

    def apply(*pairs):
        source, module = Path(gpt.__file__).read_text(), type(sys)("edited_gpt")
        for old, new in zip(pairs[::2], pairs[1::2], strict=True):
            assert source.count(old) == 1
            source = source.replace(old, new)
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(source, module.__dict__)
        monkeypatch.setattr(matching, "GPT", module.GPT)
        monkeypatch.setattr(trial, "_model", lambda config, device: randomised(module.GPT(config), module.Linear))
        return module

    def randomised(model, linear):
        with monkeypatch.context() as patch:
            patch.setattr(trial, "Linear", linear)
            trial.randomise(model)
        return model

    return apply


def choose(runtime=None, rows=1, config=CONFIG):
    with closing(Worker()) as worker:
        return choice.choose_kernels(trial.Trials(config, runtime or cpu_runtime(), rows, worker))


def stepped_aside(runtime=None):
    """By kernel and layers, the reason; if every trial were passed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trial.Trials, "_result", lambda *arguments: {})
        rows = choose(runtime).describe()["kernel_trials"]
    return {(each["kernel"], each["layers"]): each["problem"] for each in rows if "problem" in each}


MLP, QKV, LOSS = [("mlp", "0,1")], [("qkv", "0,1")], [("cross_entropy", "all")]
DOWN = "        self.down = "
EDITS = {
    "leaky": ([RELU2, "F.leaky_relu(self.up(h), 1e-4).square()"], MLP),
    "a gain within rounding": ([RELU2, f"{RELU2} * 1.0001"], MLP),
    "a clamp that random inputs never reach": ([RELU2, f"{RELU2}.clamp(max=1e6)"], MLP),
    "dropout": ([RELU2, f"F.dropout({RELU2}, 0.1, self.training)"], MLP),
    "another power": ([RELU2, "F.relu(self.up(h)) ** 2.001"], MLP),
    "only the gradient": ([RELU2, "F.relu(self.up(h.detach()) + 0 * self.up(h)).square()"], MLP),
    "a neutral parameter": (
        [DOWN, f"        self.b = nn.Parameter(torch.zeros(1))\n{DOWN}", RELU2, f"{RELU2} + self.b"],
        MLP,
    ),
    "in place on a view": (
        [f"return self.down({RELU2})", f"a = {RELU2}; a[..., :1].zero_(); return self.down(a)"],
        MLP,
    ),
    "one layer": (
        ["MLP(config)\n", "MLP(config)\n        self.mlp.on = layer\n", RELU2, f"{RELU2} * 2 if self.on else {RELU2}"],
        [("mlp", "1")],
    ),
    "a kept activation": ([f"return self.down({RELU2})", f"self.a = {RELU2}; return self.down(self.a)"], MLP),
    "a list of inputs": (
        [DOWN, f"        self.seen = []\n{DOWN}", "return self.down(", "self.seen.append(h); return self.down("],
        MLP,
    ),
    "a count of calls": (
        [DOWN, f"        self.n = 0\n{DOWN}", "return self.down(", "self.n += 1; return self.down("],
        MLP,
    ),
    "a hook": ([DOWN, f"        self.up.register_forward_hook(lambda m, i, o: o + 1)\n{DOWN}"], MLP),
    "another argument": (
        [
            "self.mlp(rms(x))",
            "self.mlp(rms(x), 2)",
            "(self, h: Tensor) -> Tensor:\n        return self.down",
            "(self, h, n=1):\n        return self.down",
        ],
        [("mlp", "all")],
    ),
    "no mark": (["@fusable\n    def forward(self, h:", "def forward(self, h:"], [("mlp", "all")]),
    "epsilon": (["(x.size(-1),))", "(x.size(-1),), eps=1e-6)"], QKV),
    "q for k": (["(self.q, self.k, self.v)", "(self.k, self.q, self.v)"], QKV),
    "the rotation's sign": (["a * cos + b * sin, b * cos - a * sin", "a * cos - b * sin, b * cos + a * sin"], QKV),
    "Linear": ([LINEAR, f"{LINEAR} * 2"], MLP + QKV + LOSS),
    "label smoothing": (['reduction="none"', 'reduction="none", label_smoothing=1e-5'], LOSS),
    "no cap": (["loss.soft_cap(", "("], LOSS),
    "padding": (["(tokens, self.weight)", "(tokens, self.weight, padding_idx=0)"], [("embedding", "all")]),
    "a comment and a spelling": ([RELU2 + ")", "torch.relu(self.up(h)) ** 2)  # Primer"], []),
    "the gate": (["3 * torch.sigmoid", "2 * torch.tanh"], []),
    "a wider MLP": (["Linear(C, 4 * C", "Linear(C, 6 * C", "Linear(4 * C", "Linear(6 * C"], []),
    "the block": (["x + self.mlp(rms(x))", "x + 2 * self.mlp(rms(x))"], []),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_kernel_steps_aside_for_exactly_the_edits_that_change_its_mathematics(edit, name):
    pairs, expected = EDITS[name]
    edit(*pairs)
    assert list(stepped_aside()) == expected


def test_the_kernels_follow_the_constants_as_far_as_they_can(monkeypatch):
    monkeypatch.setattr(gpt, "QK_SCALE", 1.0)
    monkeypatch.setattr(loss, "SOFT_CAP", 30)
    assert not stepped_aside()
    monkeypatch.setattr(loss, "SOFT_CAP", 100)
    assert "SOFT_CAP of at most" in stepped_aside(cpu_runtime(kernels=False))[LOSS[0]]


@pytest.mark.parametrize(("fp8", "trials"), [(True, 1), (None, 2)])
def test_under_fp8_every_kernel_stays_and_is_tried_in_each_precision_that_it_may_run_in(
    fp8_on_cpu, inline_trials, fp8, trials
):
    chosen = choose(cpu_runtime(fp8=fp8, dtype="bfloat16"), config=ModelConfig(2, 128, 2, 2, 32, 128, "SL")).describe()
    assert chosen["kernels"] == ALL
    for kernel in choice.WITH_FP8:
        *others, in_fp8 = (each["error"] for each in chosen["kernel_trials"] if each["kernel"] == kernel)
        assert len(others) == trials - 1 and max(others, default=0) < trial.TOLERANCE < in_fp8


def test_an_edit_to_linear_reaches_training_scoring_and_decoding(edit):
    """Doubling every map's output must be the same as doubling its weights."""
    plain, edited = gpt.GPT(CONFIG), edit(LINEAR, f"{LINEAR} * 2").GPT(CONFIG)
    trial.randomise(plain)
    maps = {f"{name}.weight" for name, module in plain.named_modules() if isinstance(module, gpt.Linear)}
    edited.load_state_dict({name: each / 2 if name in maps else each for name, each in plain.state_dict().items()})
    choose(cpu_runtime(kernels=False)).install(edited)
    tokens = torch.randint(100, (2, 32))
    torch.testing.assert_close(
        *(Passes(each, 2).accumulate(tokens, tokens, torch.tensor(1.0)) for each in (plain, edited))
    )
    torch.testing.assert_close(*(each.token_losses(each(tokens), tokens) for each in (plain, edited)))
    assert greedy(plain, [[1, 2, 3]], 8) == greedy(edited, [[1, 2, 3]], 8)


@pytest.mark.slow
def test_the_manuals_gelu_edit_turns_the_fused_mlp_off_and_trains_gelu(cli):
    page = " ".join((ROOT / "docs/experiments.md").read_text().split())
    old, new = re.search(r"replace `(.+?)` with `(F\.gelu.+?)`", page).groups()
    shutil.copytree(ROOT / "nanochat", "edited/nanochat", ignore=shutil.ignore_patterns("__pycache__"))
    source = Path("edited/nanochat/model/gpt.py")
    source.write_text(source.read_text().replace(old, new))
    cli.settings |= SHORT | {"num_iterations": 4, "matrix_lr": 10, "unembedding_lr": 10}
    commands = [["train", *flags(cli.settings | each)] for each in ({}, {"run_name": "plain", "kernels": 0})]
    script = f"from nanochat.cli.main import main; assert not any(map(main, {commands}))"
    process = cli.spawn(sys.executable, "-c", script, env=os.environ | {"PYTHONPATH": "edited"})
    assert (
        process.exits_with(0) and "mlp kernel steps aside for the plain code: MLP.forward uses gelu" in process.output
    )
    assert [runtime_of(cli.show(name))["kernels"] for name in ("tiny", "plain")] == [
        "qkv, cross_entropy, embedding",
        "none",
    ]
    cli.train(run_name="relu", kernels=0)
    fused, plain, relu = (losses(cli.history(name)) for name in ("tiny", "plain", "relu"))
    assert fused == pytest.approx(plain, abs=5e-4) and fused != pytest.approx(relu, abs=5e-3)


def test_a_fused_run_matches_the_plain_one_and_resumes_exactly_without_new_trials(cli, inline_trials, monkeypatch):
    cli.settings |= SHORT | {"num_iterations": 3}
    whole = cli.train(run_name="whole").json
    assert runtime_of(whole)["kernels"] == ALL
    monkeypatch.delattr(Worker, "call")
    with sigterm_after(1):
        assert cli.train().code == 75
    resumed = cli.train().json
    assert resumed["weights_sha256"] == whole["weights_sha256"]
    assert all(each["cached"] and each["chosen"] for each in runtime_of(resumed)["kernel_trials"])
    assert runtime_of(cli.train(run_name="plain", kernels=0).json)["kernels"] == "none"
    assert losses(cli.history()) == pytest.approx(losses(cli.history("plain")), abs=1e-5)


def test_trials_reach_a_new_machine_through_the_store(cli, s3, home, inline_trials, monkeypatch):
    monkeypatch.setattr(choice, "FUSIONS", {"mlp": FUSIONS["mlp"]})
    cli.train(**SHORT)
    shutil.rmtree(home)
    assert [each["cached"] for each in runtime_of(cli.train(run_name="second", **SHORT).json)["kernel_trials"]] == [
        True
    ]


def test_kernels_that_are_asked_for_and_cannot_run_are_refused(cli, monkeypatch):
    assert cli.train(kernels=1, dtype="float16").refused("--kernels 1", "bfloat16")
    monkeypatch.delenv("TRITON_INTERPRET")
    assert cli.train(kernels=1).refused("--kernels 1", "Ampere", "TRITON_INTERPRET")


def good(module, h):
    return plain_method(module, "forward")(module, h)


def wrong_gradient(module, h):
    return good(module, h + 0.1 * (h - h.detach()))


def wrong_weight_gradient(module, h):
    return torch.nn.functional.linear(module.up(h).relu().square(), module.down.weight.detach().to(h.dtype))


def one_wrong_position(module, h):
    y = good(module, h).clone()
    y[-1, -1] *= 1.5
    return y


def segfaults(module, h):
    ctypes.string_at(0)


def hangs(module, h):
    Path("hanging").write_text(str(os.getpid()))
    time.sleep(3600)


def spoils_the_process(module, h):
    """Like a CUDA fault, after which every later call in the process fails too."""
    torch.nn.functional.linear = None
    raise RuntimeError("CUDA error: an illegal memory access was encountered")


def finds_the_disk_full(module, h):
    Path("/dev/full").write_text("a compiled kernel")


def needs_little(module, h):
    if len(h) > 2:
        raise RuntimeError("Triton Error [CUDA]: out of memory")
    return good(module, h)


def load_own(name, kernel, compile):
    return globals()[name]


@pytest.fixture
def offer(monkeypatch):
    """A function of this file, by name, in place of every fused kernel."""
    monkeypatch.setattr(choice, "FUSIONS", {"mlp": FUSIONS["mlp"]})
    return lambda name: monkeypatch.setattr(choice, "load_fused", partial(load_own, name))


def outcome(rows=2, **settings):
    return choose(cpu_runtime(**settings), rows).trials[-1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("wrong_gradient", "gradient for argument 1 is off"),
        ("wrong_weight_gradient", "gradient for down.weight is missing"),
        ("one_wrong_position", "output is off"),
    ],
)
def test_planted_faults_fail_the_trial_for_good(offer, inline_trials, dtype, name, problem):
    offer(name)
    first, second = (outcome(rows=128, dtype=dtype) for _ in range(2))  # so many that the norm of all hides one
    assert problem in first["problem"] and not first["chosen"] and second == first | {"cached": True}


def test_a_trial_that_runs_out_of_memory_halves_its_batch(offer, inline_trials):
    offer("needs_little")
    assert outcome(rows=8).items() >= {"rows": 2, "chosen": True}.items()


def test_a_trial_is_compiled_if_training_is(offer, inline_trials, monkeypatch):
    def backend(graph, inputs):
        raise RuntimeError("ptxas failed")

    offer("good")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    assert "ptxas failed" in outcome(compile=True)["problem"] and outcome(compile=False)["chosen"]


@pytest.fixture
def gpu_clock(monkeypatch):
    """CUDA's events on a stand-in for a stream, which waits for the host unless it has work queued."""
    clock = SimpleNamespace(host=0.0, gpu=0.0)

    def queue(gpu_ms, host_ms=0.0):
        clock.host += host_ms
        clock.gpu = max(clock.gpu, clock.host) + gpu_ms
        return clock.gpu

    class Event(SimpleNamespace):
        def record(self):
            self.at = queue(0)

        def synchronize(self):
            clock.host = clock.gpu

        def elapsed_time(self, end):
            return end.at - self.at

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: queue(cycles / 2e6))
    return queue


@pytest.mark.parametrize(
    ("kernels", "ms", "plain_ms", "chosen"), [(None, 1, 2, True), (None, 1.98, 2, False), (True, 3, 2, True)]
)
def test_a_kernel_must_beat_the_plain_code_by_a_margin_on_the_gpus_clock_however_busy_the_host(
    offer, inline_trials, gpu_clock, monkeypatch, kernels, ms, plain_ms, chosen
):
    def costing(gpu_ms, host_ms):
        return lambda *names: lambda *arguments: gpu_clock(gpu_ms, host_ms) and good(*arguments)

    monkeypatch.setattr(choice, "load_fused", costing(ms, host_ms=9))
    monkeypatch.setattr(choice, "load_rival", costing(plain_ms, host_ms=1))
    monkeypatch.setattr("nanochat.device.runtime._choose_kernels", lambda *arguments: (kernels, ""))
    result = outcome()
    assert result["chosen"] == chosen and (result.get("ms"), result.get("plain_ms")) == (
        (None, None) if kernels else (ms, plain_ms)
    )


def test_a_worker_is_replaced_when_its_time_is_up():
    with closing(Worker()) as worker:
        first = worker.call(os.getpid)
        with pytest.raises(WorkerFailed, match="took over"):
            worker.call(time.sleep, 3600, seconds=0.01)
        assert worker.call(os.getpid) != first and not psutil.pid_exists(first)


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("hangs", "it took over"),
        pytest.param("segfaults", "Segmentation fault", marks=pytest.mark.slow),
        pytest.param("spoils_the_process", "illegal memory access", marks=pytest.mark.slow),
        pytest.param("finds_the_disk_full", "No space", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_a_run_survives_a_trial_that_does_not_end_and_the_next_machine_tries_again(
    cli, s3, home, offer, monkeypatch, request, name, problem
):
    def time_is_up_once_it_hangs(pipe, seconds, real=Connection.poll):
        wait_for(lambda: real(pipe) or (Path("hanging").exists() and Path("hanging").read_text()))
        return real(pipe)

    offer(name)
    with monkeypatch.context() as patch:
        patch.setattr(Connection, "poll", time_is_up_once_it_hangs)
        result = cli.train(**SHORT)
    assert problem in runtime_of(result.json)["kernel_trials"][0]["problem"] and "passed over" in result.err
    assert name != "hangs" or not psutil.pid_exists(int(Path("hanging").read_text()))
    assert not list(home.glob("compiled/*/trials/*"))

    shutil.rmtree(home)
    offer("good"), request.getfixturevalue("inline_trials")
    assert runtime_of(cli.train(run_name="again", **SHORT).json)["kernels"] == "mlp"


def test_trials_that_there_was_no_time_for_or_whose_record_is_damaged_are_made_next_time(
    offer, inline_trials, monkeypatch, home
):
    offer("good")
    with monkeypatch.context() as patch:
        patch.setattr(trial, "ALL_TRIALS_S", 0)
        assert "used up" in outcome()["problem"]
    assert "cached" not in outcome() and outcome()["cached"]
    (record,) = home.glob("compiled/*/trials/*.json")
    for damage in ("", "[]", record.read_text().replace("rows", "rowz")):
        record.write_text(damage)
        assert "cached" not in outcome()
    assert "cached" not in outcome(rows=3)


def test_an_edit_that_only_the_real_device_runs_gets_a_new_trial_and_others_do_not(edit, inline_trials, monkeypatch):
    def first_trial():
        return choose().trials[-1]

    monkeypatch.setattr(choice, "FUSIONS", {"mlp": FUSIONS["mlp"]})
    assert first_trial()["chosen"]
    edit("x + self.mlp(rms(x))", "x + 2 * self.mlp(rms(x))", RELU2 + ")", RELU2 + ")  # Primer")
    assert first_trial()["cached"]
    edit(RELU2, f"{RELU2} if h.is_meta else F.gelu(self.up(h))")
    assert "output is off" in first_trial()["problem"]


def test_doctor_tries_failed_kernels_again(cli, offer, inline_trials, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    offer("good")
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "good", wrong_weight_gradient)
        assert runtime_of(cli.train(**SHORT).json)["kernels"] == "none"
    assert cli("doctor", "--json", *flags(cli.settings | SHORT)).json["checks"]["kernels"]["detail"] == "mlp"
    assert runtime_of(cli.train(run_name="after", **SHORT).json)["kernels"] == "mlp"


def test_a_signal_during_a_trial_ends_the_run_and_its_worker_and_blames_no_kernel(cli, offer, home, monkeypatch):
    def interrupt(*arguments):
        wait_for(lambda: Path("hanging").exists() and Path("hanging").read_text())
        signal.raise_signal(signal.SIGTERM)

    offer("hangs")
    monkeypatch.setattr("nanochat.tracking.tracker.Tracker.go_live", interrupt)
    result = cli.train(**SHORT)
    assert result.code == 75 and "passed over" not in result.err
    assert not psutil.pid_exists(int(Path("hanging").read_text())) and not list(home.glob("compiled/*/trials/*"))


@pytest.mark.parametrize("fp8", [0, pytest.param("auto", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_model_that_does_not_compile_with_its_kernels_trains_without_them(
    cli, inline_trials, monkeypatch, fp8_on_cpu, fp8
):
    def backend(graph, inputs):
        if (
            "resid_lambda" in graph.code and graph.code.count("autograd_function_apply(") > 1
        ):  # a whole block, not a trial
            raise RuntimeError("a bug in the compiler")
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr("nanochat.train.warmup.rehearse", lambda *arguments: None)
    result = cli.train(compile=1, fp8=fp8, **SHORT)
    assert "and none fused" in result.err
    assert runtime_of(result.json)["kernels"] == "none"
    assert result.json["loss"] == pytest.approx(cli.train(run_name="plain", kernels=0, **SHORT).json["loss"], abs=1e-5)


def test_each_fallback_is_simpler_and_the_last_is_plain_pytorch():
    kernels, tried = Kernels("flex", {"": "cross_entropy", "blocks.0.mlp": "mlp"}), []
    while kernels := kernels.simpler():
        tried.append((kernels.attention, kernels.stand_ins))
    assert tried == [("torch-flash", {"": "chunked_loss"}), ("sdpa", {"": "chunked_loss"})]
