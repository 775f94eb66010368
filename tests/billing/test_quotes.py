"""The quote is the whole bill, and the default time between saves is the cheapest."""

import json
import random
import statistics

import pytest
import yaml

import costs.estimate
from costs.estimate import COMPILE_CACHE_BYTES, COMPILE_S, PROJECTED_STEP_S, project, published_speed
from costs.ledger import Entry, statement
from costs.prices import shipped_offers
from costs.saving import CRASHES_PER_HOUR, NOTICE_S, Saving
from costs.transfer import route
from helpers import ROOT, flags
from nanochat.billing import estimate
from nanochat.cli.flags import parse_settings
from nanochat.data import cache
from nanochat.spot.task import Task, cloud_of, gpus_of
from nanochat.train.callbacks.checkpoints import Checkpoints

OFFERS = {offer.key: offer for offer in shipped_offers()}
CLOUDS = [cloud_of(machine) for machine in Task(str(ROOT / "sky/h100_spot.yaml"), "").machines]
RUNS = 1000


@pytest.fixture(scope="module")
def d12():
    return estimate.workload(*parse_settings(["--preset", "h100_d12"]))


def h100_price(cloud):
    return OFFERS[cloud, "H100", 1].spot or OFFERS[cloud, "H100", 1].on_demand


@pytest.mark.parametrize("path", sorted(ROOT.glob("sky/*.yaml")), ids=lambda path: path.name)
def test_each_machine_of_a_task_has_a_price_with_a_date(path):
    offers = [OFFERS[cloud_of(machine), *gpus_of(machine)] for machine in Task(str(path), "").machines]
    assert all(offer.on_demand and offer.source and offer.date for offer in offers)
    assert yaml.safe_load(path.read_text())["envs"]["MARKET"] == "spot"


@pytest.mark.parametrize("cloud", CLOUDS)
def test_transfer_is_a_small_part_of_a_d12s_bill(d12, cloud):
    quote = project(d12, published_speed("H100", 1, d12), h100_price(cloud), 0.2, cloud)
    final_checkpoint = route(cloud).dollars(d12.checkpoint_bytes, 0)
    assert quote["transfer_usd"] <= max(0.15 * quote["cost_usd"], final_checkpoint)
    gpu = quote["wall_s"] / 3600 * h100_price(cloud)
    assert quote["cost_usd"] == pytest.approx(gpu + quote["transfer_usd"] + quote["controller_usd"] + quote["disk_usd"])


def test_each_cloud_and_direction_has_its_own_rate_and_unknown_stays_unknown(cli):
    rates = {each["cloud"]: each for each in cli("prices", "--json").json["transfer"]}
    assert len({rates[cloud]["send"] for cloud in CLOUDS}) == len(CLOUDS)
    assert rates["nebius"]["send"] != rates["nebius"]["fetch"] and rates["lambda"]["send"] is None
    rows = cli("estimate", "--preset", "h100_d12", "--json").json["estimates"]
    assert all((row["transfer_usd"] is None) == (row["cloud"] == "lambda") for row in rows)
    printed = cli("estimate", "--preset", "h100_d12").out
    assert "+ transfer" in printed


def test_estimate_applies_the_price_and_the_limit_that_it_is_given(cli):
    published = ("--preset", "h100_d12", "--kernels", 0)
    rows = cli("estimate", *published, "--price-per-hour", 6, "--max-dollars", 4, "--json").json["estimates"]
    assert {row["price_per_hour"] for row in rows} == {6}
    assert all(bool(row["over_budget"]) == (row["gpus"] == 1) for row in rows if row["gpu"] == "H100")


def quotes(cli, *words, gpu="H100", gpus=1):
    rows = cli("estimate", "--json", *words).json["estimates"]
    return [row for row in rows if (row["gpu"], row["gpus"]) == (gpu, gpus)]


@pytest.mark.parametrize(("preset", "fp8"), PROJECTED_STEP_S)
def test_an_h100s_step_is_the_projected_one_and_is_called_so(cli, preset, fp8):
    rows = quotes(cli, "--preset", preset, "--fp8", int(fp8))
    assert {row["step_s"] for row in rows} == {PROJECTED_STEP_S[preset, fp8]}
    assert all("projected" in row["basis"] and "no GPU run has been measured" in row["basis"] for row in rows)


def test_other_shapes_scale_the_projection_and_other_settings_keep_the_published_speed(cli):
    assert "no GPU run has been measured" in cli("estimate").out
    deeper = ("--preset", "h100_d12_fast", "--depth", 16)
    usual, larger = (estimate.workload(*parse_settings([*map(str, words)])) for words in (deeper[:2], deeper))
    flops = larger.flops_per_token * larger.batch_tokens / (usual.flops_per_token * usual.batch_tokens)
    assert quotes(cli, *deeper)[0]["step_s"] == pytest.approx(PROJECTED_STEP_S["h100_d12_fast", False] * flops)
    uncovered = [quotes(cli, *words) for words in (("--kernels", 0), ("--compile", 0), ("--dtype", "float16"))]
    assert all(rows[0]["basis"].startswith("published") for rows in [*uncovered, quotes(cli, gpu="A100")])


def test_a_measured_run_comes_before_the_projection(cli, monkeypatch):
    monkeypatch.setattr("nanochat.device.runtime.hardware_name", lambda device: "NVIDIA H100 80GB HBM3")
    cli.train()
    assert quotes(cli, *flags(cli.settings | {"dtype": "auto"}))[0]["basis"].startswith("your run tiny")


def test_the_download_and_the_tokenizer_are_counted_and_compiling_goes_on_beside_them(cli, monkeypatch):
    def parts(*words):
        return next(row for row in quotes(cli, "--preset", "h100_d12", *words) if row["cloud"] == "gcp")["parts_s"]

    rates, usual = costs.estimate, parts()
    packing_s, download_s = (
        (2205 + 80) * 2**19 / rates.PACKED_TOKENS_PER_S["vm"],
        29e8 / rates.DOWNLOAD_BYTES_PER_S["vm"],
    )
    assert usual["data"] == pytest.approx(download_s + 2e9 / rates.TOKENIZER_CHARS_PER_S["vm"] + packing_s)
    assert usual["data"] - parts("--data", "notes")["data"] == pytest.approx(download_s)
    short = parts("--num-iterations", 30, "--num-data-shards", 1)
    assert usual["compile"] == 0 and short["data"] + short["compile"] == pytest.approx(COMPILE_S)


def simulate(work, parts, saving, is_due, seed):
    """One run, through whatever ends its VMs, as the product would ledger it."""
    rng, way, entries = random.Random(seed), saving.route, []
    packing_s = work.text.packed_tokens / costs.estimate.PACKED_TOKENS_PER_S["vm"]
    shares_rows = way.worth_sharing(work.rows_bytes, packing_s, saving.price_per_hour)
    assert way.worth_sharing(COMPILE_CACHE_BYTES, COMPILE_S, saving.price_per_hour)
    shared_bytes, total_s = COMPILE_CACHE_BYTES + shares_rows * work.rows_bytes, parts["training"] + parts["evaluation"]
    download_s = work.text.download_bytes / costs.estimate.DOWNLOAD_BYTES_PER_S["vm"]
    again_s = work.rows_bytes / way.bytes_per_s if shares_rows else download_s + packing_s
    saved_s, has_shared = 0.0, False
    while True:
        preempted_s, crashed_s = (
            rng.expovariate(rate / 3600) for rate in (saving.preemptions_per_hour, CRASHES_PER_HOUR)
        )
        life_s, sent, fetched = min(preempted_s, crashed_s), 0.0, 0.0
        now = parts["setup"] + (again_s if has_shared else parts["data"] + parts["compile"])
        done_s = taken_s = saved_s
        if now < life_s:
            sent, fetched = shared_bytes * (not has_shared), shared_bytes * has_shared + saving.size * (saved_s > 0)
            has_shared = True
        while now < life_s and done_s < total_s:
            now, done_s = now + 10, done_s + 10
            if done_s < total_s and is_due(done_s - taken_s, total_s - done_s):
                now, sent, taken_s = now + saving.pause_s, sent + saving.size, done_s
                saved_s = done_s if now + saving.upload_s < life_s else saved_s
        if finished := done_s >= total_s and now + saving.upload_s < life_s:
            now, sent = now + saving.upload_s, sent + saving.size
        elif preempted_s < crashed_s and saving.notice_s and done_s > saved_s:
            sent, saved_s = sent + saving.size, done_s if saving.fits_notice else saved_s
        moved = (sent + fetched) / 1e9, way.send, fetched / 1e9, way.fetch
        entries.append(Entry({"training": now if finished else life_s}, saving.price_per_hour, 1, None, *moved))
        if finished:
            return statement(entries)["cost_usd"]


@pytest.mark.parametrize("preemptions", [0.2, 1.0])
@pytest.mark.parametrize("cloud", CLOUDS)
def test_over_many_preempted_runs_the_default_interval_is_the_cheapest_and_the_quote_holds(d12, cloud, preemptions):
    quote = project(d12, published_speed("H100", 1, d12), h100_price(cloud), preemptions, cloud)
    saving = Saving(d12.checkpoint_bytes, route(cloud), h100_price(cloud), preemptions, NOTICE_S.get(cloud, 0))

    def mean_bill(is_due):
        return statistics.fmean(simulate(d12, quote["parts_s"], saving, is_due, seed) for seed in range(RUNS))

    default = mean_bill(saving.is_due)
    best = min(mean_bill(lambda unsaved_s, _, m=m: unsaved_s >= 60 * m) for m in (1, 2, 5, 9, 12, 19, 60))
    quoted = quote["cost_usd"] - quote["controller_usd"]
    print(f"{cloud}: the default is {default / best - 1:+.1%} on the best, and the quote {quoted / default - 1:+.1%}")
    assert default <= 1.03 * best and quoted == pytest.approx(default, rel=0.05)


@pytest.fixture
def on_gcp(cli, s3, vm, monkeypatch):
    monkeypatch.setenv("SKYPILOT_CLUSTER_INFO", json.dumps({"cloud": "GCP"}))
    cli.settings |= {"price_per_hour": 4}


@pytest.mark.slow
def test_a_run_on_a_cloud_says_how_often_it_saves_unless_it_is_told(cli, on_gcp, monkeypatch):
    monkeypatch.setattr(Saving, "interval_s", 240)
    timed = Checkpoints.on_loss  # each step counts for a minute
    monkeypatch.setattr(Checkpoints, "on_loss", lambda *arguments: timed(*arguments[:-1], 60))
    chosen = cli.train(num_iterations=13, save_every=1000)
    assert "saves      every 4 minutes (a save sends" in chosen.err and "30 s notice" in chosen.err
    steps = [event["step"] for event in cli.history().events("checkpoint")]
    assert steps[0] == 4 and 12 not in steps  # so near the end, a save is not worth its price
    assert "saves " not in cli.train(run_name="told", num_iterations=13, save_minutes=30).err
    assert [event["step"] for event in cli.history("told").events("checkpoint")] == [13]


@pytest.mark.parametrize(("price", "shared"), [(1e-9, False), (1e6, True)])
def test_rows_are_uploaded_only_if_that_is_cheaper_than_packing_them_again(cli, s3, on_gcp, monkeypatch, price, shared):
    monkeypatch.setattr(cache, "ALWAYS_SHARED_BYTES", 0)
    assert cli.train(price_per_hour=price).code == 0
    assert bool(s3.objects("/rows/")) == shared
