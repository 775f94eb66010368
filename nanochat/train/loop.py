"""The training loop. It reports only by appending to the journal."""

from collections.abc import Callable

from torch import Tensor

from nanochat.attempt import Attempt
from nanochat.errors import Interrupted
from nanochat.plan import Rates
from nanochat.train.evaluations import Evaluation
from nanochat.train.meter import Meter
from nanochat.train.saver import Saver
from nanochat.train.state import TrainState


def train(
    attempt: Attempt,
    state: TrainState,
    last_step: int,
    rates_at: Callable[[int], Rates],
    take_step: Callable[[Rates], Tensor],
    evaluations: list[Evaluation],
    saver: Saver,
    meter: Meter,
) -> None:
    first_step, history = state.step, attempt.history()
    measured = {(each.kind, event["step"]) for each in evaluations for event in history.events(each.kind)}
    try:
        while True:
            if state.step == last_step:
                with meter.paused("checkpoint"):
                    saver.save_now()  # before the last evaluation, so that a crash there loses nothing
            elif saver.due():
                with meter.paused("checkpoint"):
                    saver.start()

            for evaluation in evaluations:
                done_before = state.step == first_step and (evaluation.kind, state.step) in measured
                if evaluation.due(state.step, last_step) and not done_before:
                    with meter.paused("evaluation"):
                        attempt.stop.check()
                        attempt.journal.append(evaluation.kind, step=state.step, **evaluation.measure(state.step))
            if state.step == last_step:
                return

            attempt.stop.check()
            meter.enter("first step" if state.step == first_step else "training")
            rates = rates_at(state.step)
            loss = take_step(rates)
            meter.record(state.step, rates, loss)
    except Interrupted:  # raised only between steps, so the state is whole
        with meter.paused("checkpoint"):
            saver.save_now()
        raise
    finally:
        saver.wait()
