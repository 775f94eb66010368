"""What the compiler makes of the model: its rule for residual sums, its caches, and the whole step for an H100."""

import json
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from costs.estimate import PROJECTED_STEP_S
from helpers import ROOT, flags
from nanochat.model.kernels.residual import AddInProducts

pytestmark = pytest.mark.slow

SUMS = {
    "a residual sum": (lambda x, w: x + F.linear(x.sin(), w), 1),
    "two, of which the backward pass needs the first": (
        lambda x, w: (y := x + F.linear(x.sin(), w)) + F.linear(y, w),
        2,
    ),
    "a scaled branch": (lambda x, w: x.add(F.linear(x.sin(), w), alpha=2), 0),
    "a broadcast": (lambda x, w: (y := x[:1]) + F.linear(x * y, w), 0),
    "a wider stream": (lambda x, w: (y := x.double()) + F.linear(y.sin().float(), w), 0),
    "a product that is also kept": (lambda x, w: (x + (y := F.linear(x.sin(), w))) * y, 0),
}


@pytest.mark.parametrize("name", SUMS)
def test_the_rule_for_residual_sums_changes_no_result_and_no_input(name):
    (function, rewritten), x, w = SUMS[name], torch.randn(2, 5, 8), torch.randn(8, 8)
    torch.compiler.reset()

    def results(function):
        inputs = [each.clone().requires_grad_() for each in (x, w)]
        return (y := function(*inputs)), *torch.autograd.grad(y.square().sum(), inputs), *inputs

    with torch._inductor.config.patch(post_grad_custom_post_pass=AddInProducts()):
        actual, code = run_and_get_code(results, torch.compile(function))
    torch.testing.assert_close(actual, results(function), rtol=1e-4, atol=1e-3)
    assert code[0].count("torch.ops.nanochat.add_product.default(") == rewritten


WITH_COUNTS = """
import sys, json
from torch._dynamo.utils import counters
from nanochat.cli.main import main
from nanochat.model.kernels import mlp
from nanochat.train import warmup
warmup.rehearse = print
{edit}
assert not main(sys.argv[1:])
print(json.dumps(counters["aot_autograd"]))
"""
ANOTHER_BACKWARD = """
real = mlp._MLP.backward
mlp._MLP.backward = staticmethod(lambda ctx, grad: real(ctx, -grad))
"""


def test_a_warm_start_traces_and_tries_nothing_again_unless_a_backward_pass_has_changed(cli, interpreter):
    def start(name, edit=""):
        settings = cli.settings | {"run_name": name, "compile": 1, "num_iterations": 2, "total_batch_size": 64}
        command = [sys.executable, "-c", WITH_COUNTS.format(edit=edit), "train", *flags(settings)]
        return json.loads(subprocess.check_output(command, text=True).splitlines()[-1]), cli.show(name)

    (_, cold), (counts, warm) = start("cold"), start("warm")
    assert counts["autograd_cache_hit"] == counts["total"] and warm["weights_sha256"] == cold["weights_sha256"]
    trials = warm["attempts"][0]["runtime"]["kernel_trials"]
    assert len(trials) == 5 and all(each["cached"] and each["chosen"] for each in trials)
    assert start("edited", ANOTHER_BACKWARD)[1]["weights_sha256"] != cold["weights_sha256"]


def whole_step(*words, prelude=""):
    program = (
        f"import sys; sys.path.insert(0, {str(ROOT / 'benchmarks')!r})\n{prelude}\nimport whole_step; whole_step.main()"
    )
    command = [sys.executable, "-c", program, "--json", *map(str, words)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    return done.returncode, json.loads(done.stdout)


@pytest.mark.parametrize(("preset", "most_gb", "tflop"), [("h100_d12", 270, 388), ("h100_d12_fast", 295, 338)])
def test_the_whole_step_compiles_for_an_h100_and_projects_to_what_estimate_assumes(preset, most_gb, tflop):
    (code, bf16), (fp8_code, fp8) = whole_step("--preset", preset), whole_step("--preset", preset, "--fp8")
    assert (code, fp8_code) == (0, 0)
    assert bf16["other_gb"] <= most_gb and fp8["other_gb"] <= 1.1 * bf16["other_gb"]
    assert [bf16["bf16_tflop"], fp8["bf16_tflop"] + fp8["fp8_tflop"]] == pytest.approx([tflop] * 2, abs=1)
    projected = [PROJECTED_STEP_S[preset, on] for on in (False, True)]
    assert [bf16["projected_step_s"], fp8["projected_step_s"]] == pytest.approx(projected, abs=0.002)


def in_back_out(statement):
    return f"""
import torch
from nanochat.model.gpt import GPT
def back_out(self, x, x_mid, real=GPT.back_out):
    {statement}
    return real(self, x, x_mid)
GPT.back_out = back_out
"""


FAULTS = {
    "": "",
    "a graph break": in_back_out("print(end='')"),
    "a recompilation": in_back_out("self.calls = getattr(self, 'calls', 0) + 1; x = x * self.calls"),
    "a host sync": "from nanochat import optim; optim.diagnose = lambda name, value: value.item()",
    "cannot launch": "from nanochat.model.kernels import product; product.STAGES = 6",
}


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault or "none")
def test_the_benchmark_fails_on(fault):
    small = flags({"depth": 2, "aspect_ratio": 256, "max_seq_len": 1024, "vocab_size": 1024, "total_batch_size": 2048})
    code, result = whole_step(*small, "--attention", "auto" if fault else "flex", prelude=FAULTS[fault])
    assert code == bool(fault) and bool(result["problems"]) == bool(fault)
    assert all(fault in problem for problem in result["problems"])
