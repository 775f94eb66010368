"""Kills at random moments, on a store and a machine that misbehave in every way that we know of.

Each run takes 50 kills. `SOAK_RUNS=20 pytest tests/spot/test_soak.py -s` makes it 1,000.
"""

import os
import random
import shutil
import time

import pytest

from helpers import in_step, logged_steps, wait_for
from nanochat.store.attempt import HEARTBEAT_S

KILLS, FASTER = 50, 5  # the store's bad spells and the pauses between tries are all this much shorter than in life
SOON = (
    "from nanochat.train.callbacks import watchdog; watchdog.LAST_WORDS_S = 1\n"
    "from nanochat.store import attempt; attempt.BEATS_UNTIL_DEAD = 0\n"  # each predecessor has been killed
    "from botocore.retries.standard import ExponentialBackoff as Pause\n"
    f"Pause.delay_amount = lambda *given, real=Pause.delay_amount: real(*given) / {FASTER}\n"
)
MISHAPS = {
    "none": "",
    "hang": in_step("state.step + 1", "state.step % 5 or time.sleep(3600)"),
    "clock ahead": in_step("state.step + 1", "time.time = lambda real=time.time: real() + 600"),
    "clock back": in_step("state.step + 1", "time.time = lambda real=time.time: real() - 600"),
    "full disk": "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))",
}


def bad_weather(rng):
    outage = {"ends": 0.0}

    def fault(method, path):
        if (draw := rng.random()) < 0.003 and "probes" not in path:
            outage.update(ends=time.monotonic() + 1 / FASTER, kind=rng.choice([403, "hang up"]))
        if time.monotonic() < outage["ends"]:
            return outage["kind"]
        odds = {500: 0.01, "lose reply": 0.015, 0.5 / FASTER: 0.02, "drip": 0.0205}  # a drip costs a whole stall
        return next((fault for fault, below in odds.items() if draw < below), None)

    return fault


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("SOAK_RUNS", "1"))))
def test_soak(cli, s3, home, tracking, capsys, seed):
    rng, weather = random.Random(seed), bad_weather(random.Random(-1 - seed))
    # A wide model is uploaded in parts. Its steps are so slow that fewer of them outlast the kills.
    steps, width = (150, {"aspect_ratio": 160}) if seed % 10 == 0 else (500, {})
    cli.settings |= width | {"num_iterations": steps, "eval_every": 50, "total_batch_size": 64, "price_per_hour": 3600}
    own_home = "import os; os.environ['NANOCHAT_HOME'] = os.path.abspath('unbroken-home')"
    meanwhile = cli.spawn_train(prelude=own_home, run_name="unbroken", store="local-store")
    harness_s, kills, ended = {}, 0, 0

    def attempts():
        listed = s3.client.list_objects_v2(Bucket=s3.bucket, Prefix="team/runs/tiny/attempts/", Delimiter="/")
        return len(listed.get("CommonPrefixes", []))

    while kills < KILLS:
        s3.fault, began, mishap = weather, time.monotonic(), rng.choices(list(MISHAPS), [12, 1, 1, 1, 1])[0]
        process = cli.spawn_train(prelude=SOON + MISHAPS[mishap], save_every=3, stall_seconds=5)
        if rng.random() < 0.75:  # in training, with a save under way most of the time; or else in start-up
            wait_for(lambda process=process: process.poll() is not None or "tok/s" in process.output)
        target = len(s3.requests) + rng.randint(1, 40)  # a save takes about 20
        wait_for(lambda process=process, target=target: process.poll() is not None or len(s3.requests) >= target)
        time.sleep(rng.uniform(0, 0.05))
        process.kill()
        kills, ended = kills + (process.wait() == -9), ended + (process.returncode != -9)
        assert process.returncode != 0 and "Traceback" not in process.output, process.output
        harness_s.setdefault(attempts(), time.monotonic() - began)
        shutil.rmtree(home, ignore_errors=True)
        if kills % 25 == 24:
            s3.heal()
            assert cli("sync", "--store", cli.settings["store"]).code == 0
    s3.heal()
    result = cli.train().json
    assert meanwhile.exits_with(0)
    unbroken = cli("show", "unbroken", "--json", "--store", "local-store").json
    assert len({attempt["from_step"] for attempt in result["attempts"]}) > 5
    assert result["weights_sha256"] == unbroken["weights_sha256"] and not result["damage"]
    killed = result["attempts"][:-1]
    errors = [harness_s[attempt["attempt"]] - attempt["cost_usd"] for attempt in killed]
    with capsys.disabled():
        print(f"\n{kills} kills, {ended} other ends, {len(killed)} attempts")
        print(f"the ledger is short by {sum(errors) / len(errors):.2f} s an attempt, and {max(errors):.2f} s at most")
    assert min(errors) > 0 and sum(errors) < HEARTBEAT_S * len(killed)
    assert cli("sync", "--store", cli.settings["store"]).code == 0
    (row,) = tracking.search_runs(["0"])
    assert row.info.status == "FINISHED" and logged_steps(tracking, row, "loss") == list(range(1, steps + 1))
    assert logged_steps(tracking, row, "val_bpb") == list(range(0, steps + 1, 50))
    assert len(s3.checkpoints()) == 2 and not s3.unfinished_uploads()
