"""The ledger, prices, budgets and estimates."""

import json
import signal
import time
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import boto3
import pytest
from botocore.stub import Stubber
from hypothesis import given
from hypothesis import strategies as st

from costs.estimate import Workload, project, published_speed
from costs.ledger import PARTS, Entry, statement
from costs.prices import BadPrices, is_card, read_offers, shipped_offers
from helpers import after_each_step, flags, logged_steps, sigterm_after
from nanochat.billing import machine, pricing
from nanochat.data.readers.text_file import read_text
from nanochat.errors import UserError
from nanochat.results.billing import ledger
from nanochat.stop import clock
from nanochat.store.history import AttemptLog, History

D12 = Workload(2205, 2**19, 759696048, 887098032, 0, 300)
D12_FULL_WINDOWS = replace(D12, flops_per_token=887098032)
HEADER = "cloud,instance_type,gpu,gpus,on_demand,spot,source\n"


def costs_by_step(client, row):
    return [
        p.value
        for p in sorted(client.get_metric_history(row.info.run_id, "cost_usd"), key=lambda p: (p.step, p.timestamp))
    ]


@pytest.mark.parametrize(
    ("minutes", "price", "published"), [(52.2, 13.02, 11.32), (47, 13.02, 10.20), (47, 4.83, 3.78), (134, 4.31, 9.63)]
)
def test_the_ledger_gives_the_baselines_costs(minutes, price, published):
    assert statement([Entry({"training": 60 * minutes}, price)])["cost_usd"] == pytest.approx(published, abs=0.02)


def test_published_mfus_give_the_published_step_times():
    def step_s(gpu, work):
        return project(work, published_speed(gpu, 1, work), None, 0)["step_s"]

    assert step_s("H100", D12) == pytest.approx(0.96, rel=0.03)
    assert step_s("H100", D12_FULL_WINDOWS) == pytest.approx(1.0, rel=0.03)
    assert step_s("A100", D12) == pytest.approx(step_s("A100", D12_FULL_WINDOWS))
    assert published_speed("L4", 1, D12) is None


amounts = st.floats(0, 1e4)


@given(
    st.lists(
        st.builds(
            Entry,
            st.dictionaries(st.sampled_from(PARTS), amounts),
            amounts,
            st.integers(1, 4),
            st.none(),
            amounts,
            amounts,
        ),
        min_size=1,
    )
)
def test_the_parts_sum_to_the_whole(entries):
    bill = statement(entries)
    assert sum(part["seconds"] for part in bill["parts"].values()) == pytest.approx(bill["wall_s"])
    assert sum(part["usd"] for part in bill["parts"].values()) + bill["transfer_usd"] == pytest.approx(bill["cost_usd"])
    assert statement([*entries, Entry({"setup": 1}, None)])["cost_usd"] is None


def test_a_journal_splits_into_parts():
    def attempt(number, since, *events):
        billing = {"since": since, "price_per_hour": 3600, "nodes": 2, "on_demand_per_hour": 7200, "price_per_gb": 0.1}
        return AttemptLog(
            number, {"started": since, "billing": billing}, [{"type": t, "time": at, **v} for at, t, v in events]
        )

    def phase(at, name):
        return at, "phase", {"name": name}

    def step(at, number, seconds=1):
        return at, "step", {"step": number, "seconds": seconds}

    killed = attempt(
        *(1, 0, phase(100, "data"), phase(130, "setup"), (131, "runtime", {"compile": True}), phase(132, "first step")),
        *(step(153, 1, 21), phase(153, "training"), step(154, 2), phase(154, "checkpoint"), phase(156, "training")),
        *(step(157, 3), step(158, 4), (158, "transfer", {"bytes": 2e9})),
    )
    stillborn = attempt(2, 200, (210, "heartbeat", {}))
    last = attempt(
        *(3, 300, (305, "resume", {"step": 2}), phase(305, "first step"), step(306, 3), phase(306, "training")),
        *(step(307, 4), (307, "checkpoint", {"step": 4}), phase(307, "evaluation")),
        (314, "end", {"status": "finished"}),
    )
    bill = statement(ledger(History({}, [killed, stillborn, last], [], {}), still_running=False))
    seconds = {"setup": 117, "data": 30, "compile": 20, "training": 4, "evaluation": 7, "checkpointing": 2, "lost": 2}
    assert {name: part["seconds"] for name, part in bill["parts"].items()} == seconds
    assert (bill["cost_usd"], bill["transfer_usd"], bill["saving_usd"]) == pytest.approx((364.2, 0.2, 720 - 364))


@pytest.mark.slow
def test_three_attempts_at_three_prices_one_killed(cli, tracking):
    with sigterm_after(2):
        cli.train(price_per_hour=3600)
    began = time.time()
    process = cli.spawn_train(hold_at=4, price_per_hour=7200)
    process.send_signal(signal.SIGKILL)
    process.wait()
    killed_at, heard = time.time(), cli.history().attempts[1].events[-1]["time"]
    result = cli.train(price_per_hour=1800, tracking=1).json
    walls = [attempt["wall_s"] for attempt in result["attempts"]]
    assert result["cost_usd"] == pytest.approx(walls[0] + 2 * walls[1] + walls[2] / 2, abs=0.01)
    assert began < result["attempts"][1]["started"] < heard <= killed_at
    assert walls[1] == pytest.approx(heard - result["attempts"][1]["started"], abs=0.01)
    assert result["ledger"]["parts"]["lost"]["seconds"] > 0
    (row,) = tracking.search_runs(["0"])
    costs = costs_by_step(tracking, row)
    assert costs == sorted(costs) and costs[-1] == pytest.approx(result["cost_usd"], rel=1e-3)
    assert set(logged_steps(tracking, row, "val_bpb")) <= set(logged_steps(tracking, row, "cost_usd"))


def test_only_a_vms_first_job_pays_for_its_boot(cli, monkeypatch):
    monkeypatch.setattr(machine, "_boot", lambda: ("boot", 600.0))

    def pays_boot(name, cloud, job):
        monkeypatch.setenv("SKYPILOT_CLUSTER_INFO", json.dumps({"cloud": cloud}))
        monkeypatch.setenv("SKYPILOT_INTERNAL_JOB_ID", job)
        return cli.train(run_name=name, num_iterations=1).json["ledger"]["parts"]["setup"]["seconds"] > 599

    cases = [
        ("shared-host", "Slurm", "1"),
        ("later-job", "Nebius", "2"),
        ("first", "Nebius", "1"),
        ("same-job", "Nebius", "1"),
    ]
    assert [pays_boot(*case) for case in cases] == [False, False, True, False]


@pytest.fixture
def ec2():
    client = boto3.Session().client(
        "ec2", "us-east-2", endpoint_url="http://127.0.0.1:1", aws_access_key_id="a", aws_secret_access_key="b"
    )
    with Stubber(client) as stubber:

        def page(*changes, **more):
            history = [{"Timestamp": datetime.fromtimestamp(at, UTC), "SpotPrice": price} for at, price in changes]
            stubber.add_response("describe_spot_price_history", {"SpotPriceHistory": history, **more})

        yield SimpleNamespace(client=client, page=page, stubber=stubber)


def test_spot_history_is_paged_unsorted_and_starts_early(ec2):
    ec2.page((1750, "4.0"), NextToken="more")
    ec2.page((10, "1.0"), (1500, "2.000000"))
    assert machine.spot_price(ec2.client, "p5.4xlarge", "us-east-2a", 1000, 2000) == pytest.approx(0.5 + 0.5 + 1)


def test_each_price_has_its_source_and_unknown_stays_unknown(cli, vm, ec2, monkeypatch):
    vm.identifies = True
    monkeypatch.setattr(
        "nanochat.store.s3.aws_session", lambda on_ec2: SimpleNamespace(client=lambda *a, **k: ec2.client)
    )

    def billing(name, **settings):
        found = cli.train(run_name=name, num_iterations=1, **settings).json["attempts"][0]["billing"]
        return found["price_per_hour"], (found["price_source"] or "").partition(":")[0], found["on_demand_per_hour"]

    ec2.page((0, "2.5"))
    assert billing("aws", cloud="aws") == (2.5, "AWS spot price history", 6.88)
    assert billing("given", cloud="aws", price_per_hour=1) == (1, "--price-per-hour", 6.88)
    ec2.stubber.add_client_error("describe_spot_price_history", "UnauthorizedOperation", http_status_code=403)
    assert billing("forbidden", cloud="aws") == (None, "", 6.88)
    assert billing("gcp", cloud="gcp") == (6.57, "price table", 10.98)
    assert billing("azure", cloud="azure") == (None, "", 6.98)
    ec2.page((0, "3.5"))
    assert cli("reprice", "forbidden", "--json").json["attempts"][0]["billing"]["price_per_hour"] == pytest.approx(3.5)


def test_transfer_out_of_a_cloud_is_its_own_line(cli, s3, vm):
    result = cli.train(cloud="gcp", price_per_hour=0).json
    stored = sum(item["Size"] for item in s3.client.list_objects_v2(Bucket=s3.bucket)["Contents"])
    assert result["ledger"]["transfer_gb"] == pytest.approx(stored / 1e9, rel=0.05)
    assert (
        result["cost_usd"] == result["ledger"]["transfer_usd"] == pytest.approx(0.12 * result["ledger"]["transfer_gb"])
    )
    assert cli.train(run_name="at-home", price_per_hour=0).json["cost_usd"] == 0


def test_repricing_reaches_show_runs_the_report_and_mlflow(cli, tracking, home):
    wall_s = cli.train(tracking=1, report=1).json["wall_s"]
    assert cli("reprice", "tiny").refused("--price-per-hour")
    for price in (3600, 7200):
        assert cli("reprice", "tiny", "--price-per-hour", price).code == cli("sync").code == cli("sync").code == 0
        (row,), expected = tracking.search_runs(["0"]), pytest.approx(wall_s * price / 3600, abs=0.01)
        assert cli("runs", "--json").json["runs"][0]["cost_usd"] == expected == row.data.metrics["cost_usd"]
    assert logged_steps(tracking, row, "cost_usd") == [0, 1, 2, 3, 4, 5, 6]
    with open(tracking.download_artifacts(row.info.run_id, "report/report.md", str(home))) as report:  # noqa: PTH123
        assert "7200/h (repriced by hand)" in report.read()


def test_the_users_prices_beat_the_catalog_which_beats_the_shipped_table(cli, home, tmp_path):
    catalogs = {
        "aws": [
            "p5.4xlarge,H100,1.0,7,,r,a",
            "p5.4xlarge,H100,1.0,8,3,r,b",
            ",A100,1.0,1,1,r,a",
            "p5.48xlarge,H100,8,50,20,r,a",
        ],
        "gcp": [",H100,1,9,4,r,a", "a3-highgpu-1g,,,1,0.5,r,a"],  # which prices a GPU and its machine apart
    }
    for cloud, rows in catalogs.items():
        (folder := tmp_path / ".sky/catalogs/v8" / cloud).mkdir(parents=True)
        header = "InstanceType,AcceleratorName,AcceleratorCount,Price,SpotPrice,Region,AvailabilityZone"
        (folder / "vms.csv").write_text("\n".join([header, *rows]))
    assert all(row["date"] for row in cli("prices", "--json").json["prices"])
    (home / "prices.csv").write_text(HEADER + "AWS,,h100,8,40,10,\n")
    table = {offer.key: (offer.on_demand, offer.spot) for offer in pricing.offers()}
    assert [table["aws", "H100", 1], table["aws", "H100", 8], table["nebius", "H100", 1]] == [
        (8, 3),
        (40, 10),
        (4.5, 1.25),
    ]
    assert ("aws", "A100", 1) not in table and table["gcp", "H100", 1] == (10, 4.5)
    (home / "prices.csv").write_text(HEADER + '\naws,,H100,8,"4,5",,\n')
    assert cli("prices").refused("prices.csv, line 3", "'4,5' is not a price")
    assert is_card("A100-80GB", "NVIDIA A100-SXM4-80GB") and not is_card("A100", "NVIDIA A100-SXM4-80GB")


@given(st.binary() | st.text(',;"\n 1.xH-', max_size=40).map(lambda text: (HEADER + text).encode()))
def test_any_price_file_is_read_or_refused_clearly(tmp_path, data):
    (tmp_path / "prices.csv").write_bytes(data)
    try:
        assert all(
            offer.gpus > 0
            for offer in read_offers(Path("prices.csv"), read_text(tmp_path / "prices.csv", "prices.csv"))
        )
    except (BadPrices, UserError) as error:
        assert str(error).startswith("prices.csv")


@pytest.mark.parametrize(("limit", "tracked"), [({"max_dollars": 1000}, True), ({"max_hours": 1}, False)])
def test_a_budget_stops_within_a_step_holds_across_attempts_and_resumes_when_raised(cli, tracking, limit, tracked):
    cli.settings |= {"price_per_hour": 1000, "tracking": int(tracked)}
    with after_each_step(lambda state: setattr(clock, "_offset", clock._offset + 1000)):  # each step takes 1,000 s
        with sigterm_after(2):
            assert cli.train(**limit).code == 75
        result = cli.train(**limit)
    assert result.code == 3 and "Raise the limit" in result.err
    assert (cli.show()["status"], cli.show()["step"], cli.show()["checkpoint_step"]) == ("stopped", 4, 4)
    assert [row.data.tags["status"] for row in tracking.search_runs(["0"])] == ["stopped"] * tracked
    assert cli.train(**limit).code == 3 and len(cli.show()["attempts"]) == 2
    raised = cli.train(**{name: 2 * value for name, value in limit.items()}).json
    assert raised["weights_sha256"] == cli.train(run_name="unbroken", tracking=0).json["weights_sha256"]


def test_a_projection_past_the_budget_is_warned_of_early(cli):
    with sigterm_after(5), after_each_step(lambda state: time.sleep(0.1)):
        result = cli.train(num_iterations=2000, max_hours=0.03)
    assert result.err.count("will stop unfinished") == 1


def test_a_dollar_limit_needs_every_price(cli, home):
    assert cli.train(max_dollars=1).refused("--price-per-hour") and not (home / "runs").exists()
    with sigterm_after(2):
        cli.train()
    assert cli.train(max_dollars=1, price_per_hour=1).refused("nanochat reprice tiny")


def test_estimates_from_published_figures_are_labelled_and_cheapest_first(cli):
    rows = cli("estimate", "--preset", "h100_d12", "--kernels", 0, "--json").json["estimates"]
    assert [row["cost_usd"] for row in rows] == sorted(row["cost_usd"] for row in rows)
    assert len(rows) == sum((offer.spot is not None) + 1 for offer in shipped_offers())
    assert all(row["basis"].startswith("published") for row in rows)
    lost = {row["market"]: row["lost_usd"] / row["cost_usd"] for row in rows if row["cloud"] == "nebius"}
    assert lost["spot"] > 5 * lost["on-demand"] > 0  # any host can crash
    assert rows[0]["step_s"] == pytest.approx(0.96, rel=0.03)


def test_estimates_prefer_the_users_own_measurements(cli, monkeypatch):
    monkeypatch.setattr("nanochat.device.runtime.hardware_name", lambda device: "NVIDIA A100-SXM4-40GB")
    dry_run = cli.train(dry_run=1, price_per_hour=2)
    assert "gcp 1 x A100" in dry_run.err and "nebius 1 x H100" in dry_run.err
    rows = cli("estimate", "--json", *flags(cli.settings | {"num_iterations": 600})).json["estimates"]
    for row in rows:
        assert row["basis"].startswith(
            "your run tiny" if row["gpu"] == "A100" or row["cloud"] == "yours" else "published"
        )
    d12 = cli("estimate", "--json").json["estimates"]
    assert not any("your run" in row["basis"] for row in d12 if row["cloud"] != "yours")  # too unlike the tiny run
    own = next(row for row in rows if row["cloud"] == "yours")
    assert own["parts_s"]["training"] == pytest.approx(600 * dry_run.json["step_s"])
    assert own["cost_usd"] == pytest.approx(own["wall_s"] / 1800)
