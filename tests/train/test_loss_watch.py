import math

import pytest

from helpers import after_each_step
from nanochat.errors import Diverged
from nanochat.train.callbacks.loss_watch import LossWatch

VOCAB = 32768
LEARNING = [3 + (math.log(VOCAB) - 3) * 0.98**step for step in range(500)]


def watch(losses):
    watching = LossWatch(VOCAB)
    for step, loss in enumerate(losses, 1):
        watching.see(step, loss)


@pytest.mark.parametrize("after", [[14] * 50, [8] * 210, [math.nan]])
def test_a_loss_that_stays_blown_up_ends_the_run(after):
    with pytest.raises(Diverged):
        watch(LEARNING + after)


def test_a_spike_from_which_the_run_recovers_is_only_warned_of(monkeypatch):
    warnings = []
    monkeypatch.setattr("nanochat.train.callbacks.loss_watch.log.warning", lambda *said: warnings.append(said))
    watch(LEARNING + [3 + 12 * 0.97**step for step in range(400)])
    assert len(warnings) == 1


def test_a_lost_run_ends_as_failed_long_before_its_last_step(cli):
    with after_each_step(lambda state: state.model.head.weight.data.normal_(0, 3)):
        result = cli.train(num_iterations=500, eval_every=-1)
    assert result.code == 1 and "blown up" in result.err
    assert cli.show()["status"] == "failed" and cli.show()["step"] < 60
