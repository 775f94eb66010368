"""The model, optimizer, plan and packing against figures measured from upstream nanochat."""

import hashlib
import itertools
import zlib

import numpy as np
import pytest
import torch

from helpers import flags, reference, shared
from models import fuse_everything
from nanochat.config import Experiment
from nanochat.data.packing import Document, pack_crop
from nanochat.data.prepare import prepare
from nanochat.data.sources import find_source
from nanochat.export.upstream import upstream_name
from nanochat.model.fusable import set_stand_in
from nanochat.model.gpt import GPT, ModelConfig
from nanochat.model.kernels import chunked_loss
from nanochat.optim import Optimizer
from nanochat.plan import make_plan, rates_at
from nanochat.train.passes import Passes
from nanochat.train.step import TrainState, train_step

MODEL, DATA = reference("model"), reference("data")


def named_random(name):
    return np.random.RandomState(zlib.crc32(name.encode()))


def our_parameters(model, theirs):
    return [parameter for name, parameter in model.named_parameters() if upstream_name(name) == theirs]


def joined(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def reference_model(case, chunked=True):
    sizes = [case["config"][key] for key in ("n_layer", "n_embd", "n_head", "n_kv_head", "sequence_len", "vocab_size")]
    model = GPT(ModelConfig(*sizes, case["config"]["window_pattern"]))
    for name, expected in case["parameters"].items():
        z = named_random(name).standard_normal(expected["shape"])
        if z.ndim == 1:
            z = (1 if name == "resid_lambdas" else 0.3) + 0.1 * z
        elif "wte" not in name and "value_embeds" not in name:
            z = (4 if name == "lm_head.weight" else 1) * z / np.sqrt(z.shape[1])
        parameters = our_parameters(model, name)
        for parameter, values in zip(parameters, torch.tensor(z).chunk(len(parameters)), strict=True):
            parameter.data.copy_(values.view(parameter.shape))
    if chunked:
        set_stand_in(model, "summed_loss", chunked_loss.fused)
    return model


def reference_batch(case, index):
    uniform = named_random(f"{case['name']}/batch{index}").random_sample((2, case["config"]["sequence_len"] + 1))
    rows = torch.tensor(np.floor(uniform**3 * case["config"]["vocab_size"])).long()
    return rows[:, :-1], rows[:, 1:]


def rows_hash(rows):
    return hashlib.sha256(np.asarray(rows).astype("<u2").tobytes()).hexdigest()


@pytest.mark.parametrize("expected", MODEL["sizes"], ids=lambda sizes: f"d{sizes['depth']}")
def test_plan_gives_upstreams_sizes(cli, expected):
    settings = {key: expected[key] for key in ("depth", "vocab_size", "target_param_data_ratio", "window_pattern")}
    plan = cli("plan", "--json", *flags(settings)).json
    for key, value in expected.items():
        assert plan[key] == (pytest.approx(value, rel=1e-6) if isinstance(value, float) else value), key


def test_schedule():
    plan = make_plan(Experiment())
    for step, expected in MODEL["schedule_d12"].items():
        assert vars(rates_at(int(step), Experiment(), plan)) == pytest.approx(expected | {"vocab_share": 1}, rel=1e-6)


@pytest.mark.parametrize("path", ["plain", "chunked", "fused"])
@pytest.mark.parametrize("case", MODEL["models"], ids=lambda case: case["name"])
def test_logits_loss_and_gradients(case, path, interpreter):
    model, (inputs, targets) = reference_model(case, path == "chunked"), reference_batch(case, 0)
    if path == "fused":
        fuse_everything(model)
    assert [block.attention.window for block in model.blocks] == case["left_windows"]
    logits = model.logits(model(inputs))
    for position, expected in case["logits_row1_first6"].items():
        assert logits[1, int(position), :6].tolist() == pytest.approx(expected, abs=1e-4)

    loss = Passes(model, 2).accumulate(inputs, targets, torch.tensor(1 / targets.numel())) / targets.numel()
    assert loss.item() == pytest.approx(case["loss"], rel=2e-4)
    for name, expected in case["parameters"].items():
        norm = joined(parameter.grad for parameter in our_parameters(model, name)).norm().item()
        assert norm == pytest.approx(expected["grad_norm"], rel=2e-4), name


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", MODEL["models"], ids=lambda case: case["name"])
def test_eight_optimizer_steps(case, compiled):
    model, experiment = reference_model(case), Experiment()
    before = {name: joined(our_parameters(model, name)) for name in case["parameters"]}
    state, plan = TrainState(model, Optimizer(model, experiment, 1.0), Passes(model, 1)), make_plan(experiment)
    if compiled:
        torch.compiler.reset()
        model.compile_regions(fullgraph=True)
        state.optimizer.compile()
    with torch._dynamo.config.patch(recompile_limit=64):
        losses = [train_step(state, *reference_batch(case, t), rates_at(t, experiment, plan)).item() for t in range(8)]
    assert losses == pytest.approx(case["losses_steps_0_to_7"], rel=1e-3)
    for name, expected in case["parameters"].items():
        moved = (joined(our_parameters(model, name)) - before[name]).norm().item()
        assert moved == pytest.approx(expected["moved_after_8_steps"], rel=1e-3), name


def test_packing_of_synthetic_documents():
    expected = DATA["synthetic"]
    lengths = np.floor(np.exp(np.random.RandomState(7).standard_normal(4096) + 4.3)).astype(int) + 1
    documents = [Document(np.array([0] + [index + 1] * length), length + 1) for index, length in enumerate(lengths)]
    groups = itertools.cycle([documents[start : start + 128] for start in range(0, 4096, 128)])
    rows = [row.tokens for row in itertools.islice(pack_crop(groups, 257), 3000)]
    for count, sha256 in expected["sha256_of_first_n_rows"].items():
        assert rows_hash(rows[: int(count)]) == sha256


def test_tokenizer_and_rows_of_wikipedia():
    expected, folder = DATA["wikipedia"], str(shared("wikipedia"))
    experiment = Experiment(data=folder, total_batch_size=2048, num_iterations=2000, eval_tokens=1500 * 2048)
    data = prepare(find_source(experiment, 0), experiment, make_plan(experiment))
    tokens = "\n".join(token.hex() for token in data.tokenizer.tokens)
    assert hashlib.sha256(tokens.encode()).hexdigest() == expected["sha256_of_tokens_in_hex_joined_by_newline"]
    assert data.tokenizer.encode(expected["sample_text"]) == expected["sample_ids"]
    for split, rows in (("train", data.train), ("val", data.validation)):
        hashes = expected["rows"][split]["sha256_of_first_n_rows"]
        assert {count: rows_hash(rows.tokens[: int(count)]) for count in hashes} == hashes
        assert rows.sha256 == hashes[str(len(rows.tokens))]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_training_reaches_upstreams_val_bpb(cli, dtype):
    expected = reference("training")
    ours = flags({"data": shared("wikipedia"), "dtype": dtype, "tracking": 0, "core_metric_every": -1})
    result = cli("train", "--json", *expected["flags"].split(), *ours).json
    assert result["val_bpb"] == pytest.approx(np.mean(expected["val_bpb_three_seeds"]["200"]), abs=0.02)
