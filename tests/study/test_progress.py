"""Which run a worker takes next, and with how much money."""

from nanochat.stop import clock
from nanochat.study.plan import Claim, Item, Plan
from nanochat.study.progress import Progress

ITEMS = [Item(f"s-seed={seed}", {}, [], "", "", 1) for seed in range(40)]


def run(item, status, cost, start_share=0.0):
    parts = {"setup": {"seconds": 100 * start_share}, "data": {"seconds": 0}, "compile": {"seconds": 0}}
    attempts = [{"cost_usd": cost, "billing": {"since": clock.now() - 100}, "wall_s": 100}]
    steps = {"checkpoint_step": 0, "num_iterations": 8}
    return {
        "name": item.name,
        "status": status,
        "attempts": attempts,
        "ledger": {"parts": parts},
        "wall_s": 100,
    } | steps


def progress(max_dollars, workers, *states):
    """Each state is a run's worker, share, outcome, and the arguments of `run`."""
    plan = Plan("s", "id", [], ITEMS, "", workers, max_dollars, None)
    both = list(zip(ITEMS, states, strict=False))
    claims = [Claim(item, "id", state[0], {}, clock.now(), 0, 0, *state[1:3]) for item, state in both]
    return Progress(plan, claims, {item.name: run(item, *state[3:]) for item, state in both})


def test_no_worker_takes_the_money_that_the_others_need():
    _, share = progress(100, 2, (0, 50, "finished", "finished", 1), (0, 2, "", "running", 0)).next_of(ITEMS, 1)
    assert share < 50


def test_a_run_that_the_rest_cannot_pay_for_is_not_started_but_a_boot_is_not_paid_twice():
    assert progress(1.9, 1, (0, 1.9, "finished", "finished", 1)).next_of(ITEMS, 0) is None
    assert progress(1.9, 1, (0, 1.9, "finished", "finished", 1, 0.8)).next_of(ITEMS, 0)


def test_the_runs_of_another_grid_under_the_same_name_take_none_of_the_money():
    both = progress(1, 1)
    both.claims.append(Claim(Item("s-lr=1", {}, [], "", "", 1), "other", 0, {}, clock.now(), 0, 0, 1))
    assert both.next_of(ITEMS, 0) == (ITEMS[0], 1) and not both.others(-1)


def test_a_run_that_has_just_failed_is_not_taken_and_one_whose_machine_has_gone_is():
    assert progress(None, 2, (0, None, "", "failed", 1)).next_of(ITEMS, 1)[0] == ITEMS[1]
    assert progress(None, 2, (0, None, "", "interrupted", 1)).next_of(ITEMS, 1)[0] == ITEMS[0]
