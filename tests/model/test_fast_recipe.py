"""Each option of the fast recipe against a plain statement of its mathematics, and all of them with everything else."""

import resource
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from chats import conversations
from corpora import write
from helpers import shared
from nanochat.cli.flags import parse_settings
from nanochat.config import Execution, Experiment
from nanochat.data.loader import Loader
from nanochat.device.runtime import choose_runtime
from nanochat.footprint import checkpoint_bytes
from nanochat.model import sampled_softmax
from nanochat.model.attention import sdpa
from nanochat.model.cache import KVCache
from nanochat.model.fusable import set_stand_in
from nanochat.model.gpt import GPT, rotary_angles
from nanochat.model.kernels import choice, chunked_loss, cross_entropy
from nanochat.model.key_offset import with_offset
from nanochat.model.ngrams import NGrams
from nanochat.optim import Optimizer
from nanochat.plan import make_plan, model_config, rates_at
from nanochat.train.setup import new_state
from nanochat.train.step import train_step
from tasks import jsonl, write_bundle

SMALL = Experiment(depth=3, aspect_ratio=16, head_dim=16, max_seq_len=24, vocab_size=300, total_batch_size=96)
FAST = replace(SMALL, recipe="fast", num_iterations=10)
OPTIONS = {"ngram_rows": 50, "key_offset": True, "sampled_softmax": True}
ROWS = np.random.default_rng(0).integers(12, size=(40, 25))  # few ids, so that n-grams repeat
CPU = torch.device("cpu")


def lively(experiment):
    torch.manual_seed(0)
    model = GPT(model_config(experiment))
    for tensor in model.state_dict().values():
        tensor.normal_(0, 0.3) if tensor.ndim else tensor.fill_(0.7)
    return model


def state_of(experiment, **settings):
    execution = Execution(**{"device": "cpu", "dtype": "float32", "device_batch_size": 3} | settings)
    return new_state(experiment, make_plan(experiment), choose_runtime(execution, 0))


def take_a_step(state, experiment, device=CPU):
    loader, rates = Loader(ROWS, 4, device), rates_at(state.step, experiment, make_plan(experiment))
    train_step(state, *loader.batch(state.step), rates, loader.samples(state.step, rates.vocab_share, 300))
    return rates


@pytest.mark.parametrize("option", [*OPTIONS, "recipe"])
@torch.no_grad()
def test_no_position_sees_a_later_token_and_cached_decoding_matches(option):
    model = lively(replace(SMALL, **{option: OPTIONS.get(option, "fast")}))
    tokens = torch.tensor(ROWS[:2, :20])
    whole = model(tokens)
    for cut in (1, 2, 9):
        changed = model(torch.cat([tokens[:, :cut], tokens[:, cut:] + 1], dim=1))
        assert torch.equal(changed[:, :cut], whole[:, :cut]) and not torch.allclose(changed[:, cut], whole[:, cut])
    cache, lengths, rows = KVCache(2, 30, CPU), torch.tensor([1, 5]), torch.tensor([1, 0, 1])
    model(tokens[:, :5], cache, lengths)
    cache.select(rows)
    for first, count in ((0, 3), (3, 1), (4, 1)):
        at = rows[:, None], lengths[rows, None] + first + torch.arange(count)
        torch.testing.assert_close(model(tokens[at], cache), whole[at], atol=1e-4, rtol=1e-4)


def test_a_row_depends_on_just_its_n_gram_and_each_table_hashes_evenly_in_its_own_way():
    with torch.device("meta"):
        ngrams = NGrams(2, 2**20, 128)
    bigram, trigram, other_bigram, _ = ngrams.index(
        torch.tensor([[9, 1, 2, 3], [8, 1, 2, 3], [9, 7, 2, 3], [9, 1, 3, 2]])
    )[:, -1].T.tolist()
    assert bigram[0] == bigram[1] == bigram[2] != bigram[3] and other_bigram[0] != bigram[0]
    assert trigram[0] == trigram[1] and len(set(trigram)) == 3
    pairs = torch.cartesian_prod(torch.arange(512), torch.arange(512))
    for table in ngrams.index(pairs)[:, -1].T:
        assert len(table.unique()) == pytest.approx(2**20 * (1 - np.exp(-1 / 4)), rel=0.02)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_sparse_update_is_that_of_a_dense_gradient(compiled):
    experiment = replace(SMALL, ngram_rows=400, num_iterations=10, warmup_steps=0)
    state, _ = state_of(experiment)
    if compiled:
        state.optimizer.ngram_update = torch.compile(state.optimizer.ngram_update, fullgraph=True)
        state.model.ngrams.hash = torch.compile(state.model.ngrams.hash, fullgraph=True)
    state.model.load_state_dict(lively(experiment).state_dict())
    square = torch.zeros(state.model.ngrams.weight.shape[:2])
    for step in range(3):
        dense, rows = GPT(state.model.config), torch.tensor(ROWS[4 * step : 4 * step + 4])
        dense.load_state_dict(state.model.state_dict())
        table = dense.ngrams.weight.requires_grad_()
        (dense.summed_loss(dense(rows[:, :-1]), rows[:, 1:]) / 96).backward()
        square = 0.995 * square + 0.005 * table.grad.square().mean(-1)
        rate = experiment.ngram_lr * (96 / 2**19) ** 0.5 * take_a_step(state, experiment).lr_multiplier
        expected = table - rate * table.grad / ((square[..., None] / (1 - 0.995 ** (step + 1))).sqrt() + 1e-10)
        assert 0.05 < (expected != table).float().mean() < 0.5
        torch.testing.assert_close(state.model.ngrams.weight, expected)


def test_the_key_offset_moves_just_the_channels_that_do_not_turn():
    k = torch.randn(1, 5, 2, 16)
    expected = k.clone()
    for channel in (4, 5, 6, 7, 12, 13, 14, 15):
        expected[:, 1:, :, channel] = k[:, :-1, :, channel]
    assert torch.equal(with_offset(lambda q, k, v, window: k, None, "", k, k, k, 5), expected)
    half, whole = (rotary_angles(torch.arange(5), 16, torch.float32, half) for half in (True, False))
    assert torch.equal(half[..., :4], whole[..., :4]) and half[0, ..., 4:].eq(1).all() and not half[1, ..., 4:].any()
    model, keys = lively(replace(SMALL, key_offset=True, max_seq_len=256)), []
    model.kernel = lambda q, k, v, window: (
        keys.append(torch.equal(k[:, 0, :, 4], k[:, 1, :, 4])) or sdpa(q, k, v, window)
    )
    model(torch.tensor([[1, 2, 3]]))
    assert keys == [False, False, True]  # only in the full-context layer


@pytest.mark.parametrize("stand_in", [None, chunked_loss.fused, cross_entropy.fused])
def test_sampled_softmax_is_the_loss_with_the_other_logits_masked(stand_in, interpreter):
    model, targets, hidden = lively(SMALL), ROWS[:2, 1:] * 20, torch.randn(2, 24, 48, requires_grad=True)
    (ids,), _ = sampled_softmax.choose(targets, 7, 0.25, 300)
    assert (
        set(targets.flat) < set(ids)
        and len(set(ids)) == 96
        and set(ids) != set(sampled_softmax.choose(targets, 8, 0.25, 300)[0][0])
    )
    mask = torch.full((300,), -torch.inf).index_fill(0, ids := torch.tensor(ids), 0)
    expected = F.cross_entropy(
        (model.logits(hidden) + mask).flatten(0, 1), torch.tensor(targets).flatten(), reduction="sum"
    )
    set_stand_in(model, "summed_loss", stand_in)
    losses = model.summed_loss(hidden, torch.tensor(targets), ids), expected
    results = []
    for loss in losses:
        hidden.grad = model.head.weight.grad = None
        loss.backward()
        results.append((loss, hidden.grad, model.head.weight.grad))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_the_plan_counts_tables_apart_and_the_flops_really_done():
    reference, fast = (make_plan(Experiment(recipe=recipe)) for recipe in ("reference", "fast"))
    assert (fast.scaling_params, fast.num_iterations) == (reference.scaling_params, reference.num_iterations)
    assert fast.ngram_params == 12 * 2**20 * 64
    flops = [fast.flops_per_token_at(rates_at(step, Experiment(), fast)) for step in range(fast.num_iterations)]
    assert flops[-1] == pytest.approx(reference.flops_per_token + 6 * 6 * 128 * 768)
    assert flops[-1] - flops[0] == 0.75 * 6 * 32768 * 768 and np.mean(flops) == pytest.approx(
        fast.flops_per_token, rel=1e-3
    )


def test_a_d12_checkpoint_is_as_large_as_the_quote_assumes():
    experiment = Experiment(recipe="fast")
    with torch.device("meta"):
        model = GPT(model_config(experiment)).place(torch.device("meta"), torch.bfloat16, sdpa)
        tensors = [*model.state_dict().values(), *Optimizer(model, experiment, 1.0).tensors().values()]
    size = sum(tensor.nbytes for tensor in tensors)
    assert size < 6e9 and checkpoint_bytes(make_plan(experiment)) == pytest.approx(size, rel=0.02)


def test_a_step_reads_nothing_back_and_allocates_nothing_that_grows_with_the_tables():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            assert operator.overloadpacket.__name__ not in (
                "_local_scalar_dense",
                "nonzero",
                "_unique2",
                "masked_select",
            )
            result = operator(*args, **kwargs or {})
            old = {each.untyped_storage().data_ptr() for each in tree_leaves(args) if torch.is_tensor(each)}
            new = [each for each in tree_leaves(result) if torch.is_tensor(each)]
            sizes[-1] += sum(each.nbytes for each in new if each.untyped_storage().data_ptr() not in old)
            return result

    sizes = []
    for rows in (100, 100_000):
        state, _ = state_of(experiment := replace(FAST, ngram_rows=rows))
        loader, rates = Loader(ROWS, 4, CPU), rates_at(0, experiment, make_plan(experiment))
        sizes.append(0)
        with Watch():
            train_step(state, *loader.batch(0), rates, loader.samples(0, rates.vocab_share, 300))
    assert sizes[0] == sizes[1] > 0


def test_it_compiles_whole_and_once_and_keeps_every_fused_kernel(untried_kernels):
    experiment = replace(FAST, depth=2, aspect_ratio=24)
    plain, _ = state_of(experiment, kernels=False, device_batch_size=4)
    state, choices = state_of(experiment, device_batch_size=4)
    assert choices["kernels"] == ", ".join(choice.FUSIONS)
    torch.compiler.reset()
    state.model.compile_regions(backend="eager", fullgraph=True)
    for stance in ("default", "fail_on_recompile", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            take_a_step(state, experiment), take_a_step(plain, experiment)
    assert plain.model.ngrams.weight.any()
    torch.testing.assert_close(state.model.ngrams.weight, plain.model.ngrams.weight, atol=1e-4, rtol=1e-2)


@pytest.fixture
def fast(cli):
    cli.settings |= {"recipe": "fast", "total_batch_size": 7 * 32}  # chunks of five rows straddle ranks and passes


@pytest.mark.parametrize(
    "dtype", ["bfloat16", *(pytest.param(each, marks=pytest.mark.slow) for each in ("float32", "float16"))]
)
@pytest.mark.slow
def test_a_killed_run_resumes_from_s3_on_a_wiped_disk_to_the_same_weights(cli, fast, s3, home, dtype):
    cli.settings |= {"dtype": dtype}
    process = cli.spawn_train(hold_at=4, save_every=3)
    process.kill(), process.wait()
    shutil.rmtree(home)
    assert cli.train().json["weights_sha256"] == cli.train(run_name="unbroken").json["weights_sha256"]


def test_neither_ranks_nor_the_device_batch_change_more_than_rounding(cli, fast, home):
    assert cli.spawn_train(nproc=2, run_name="two").exits_with(0)
    runs = [cli.show("two"), cli.train().json, cli.train(run_name="whole", device_batch_size=7).json]
    tables = [load_file(home / run["checkpoint"] / "model.safetensors")["ngrams.weight"] for run in runs]
    for run, table in zip(runs[1:], tables[1:], strict=True):
        assert run["val_bpb"] == pytest.approx(runs[0]["val_bpb"], abs=1e-4) and run["loss"] == pytest.approx(
            runs[0]["loss"], abs=1e-4
        )
        assert (table - tables[0]).norm() < 0.01 * table.norm()


def test_it_is_scored_branched_and_fine_tuned_but_not_exported(cli, fast, tmp_path):
    trained = cli.train(keep_every=2, core_metric_every=6, eval_bundle=write_bundle(tmp_path / "bundle")).json
    branch = ("train", "--from", "tiny@2", "--tracking", 0, "--report", 0, "--json")
    assert trained["core"] is not None and cli(*branch).json["weights_sha256"] == trained["weights_sha256"]
    assert cli(*branch, "--recipe", "reference").refused("--recipe")
    assert cli(*branch, "--max-seq-len", 256, "--total-batch-size", 256).refused("key offset", "--max-seq-len")
    write(Path("chats.jsonl"), jsonl({"messages": each} for each in conversations(30)))
    tuning = ("--data", "chats.jsonl", "--num-iterations", 2, "--tracking", 0, "--report", 0, "--run-name", "tuned")
    assert cli("sft", "--model", "tiny", *tuning).code == 0
    assert cli("chat", "--model", "tuned", "--prompt", "a", "--max-tokens", 3, "--json").json["finish_reason"]
    assert cli("export", "out", "--model", "tiny").refused("n-gram tables", "--format hf")


def test_the_preset_is_scored_like_the_baseline_and_is_called_a_projection(cli):
    (fast, _), (baseline, _) = (parse_settings(["--preset", name]) for name in ("h100_d12_fast", "h100_d12"))
    assert replace(fast, recipe="reference", num_iterations=2205) == baseline
    fast, baseline = (cli("estimate", "--json", "--preset", name) for name in ("h100_d12_fast", "h100_d12"))
    assert "projection" in fast.err and "CORE may be lower" in fast.err and not baseline.err
    assert 1.6e9 < fast.json["workload"]["checkpoint_bytes"] - baseline.json["workload"]["checkpoint_bytes"] < 1.8e9
    on_gcp = [next(row for row in each.json["estimates"] if row["cloud"] == "gcp") for each in (fast, baseline)]
    assert on_gcp[0]["save_minutes"] > on_gcp[1]["save_minutes"]


@pytest.mark.slow
def test_the_entry_point_runs_the_real_model_on_the_cpu_within_20_gb(cli):
    settings = {"device": "cpu", "data": shared("wikipedia"), "num_iterations": 2, "total_batch_size": 2048}
    assert cli.mlflow_run("h100_d12_fast", settings | {"eval_tokens": 2048, "run_name": "tiny"}).wait() == 0
    run, saved = cli.show(), cli.history().latest("checkpoint")
    peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6
    print(f"{peak_gb:.1f} GB at the peak, and a checkpoint of {saved['bytes'] / 1e9:.2f} GB")
    assert (run["status"], run["plan"]["ngram_params"]) == ("finished", 12 * 2**20 * 64) and 5 < peak_gb < 20
