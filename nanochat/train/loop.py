"""The training loop. It reports only by appending to the journal."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from nanochat.attempt import Participant
from nanochat.errors import Diverged, Interrupted, StoreUnavailable
from nanochat.plan import Rates
from nanochat.train.evaluations import Evaluation
from nanochat.train.meter import Meter, collector_off
from nanochat.train.saver import Saver
from nanochat.train.state import TrainState

log = logging.getLogger(__name__)


@collector_off()
def train(
    attempt: Participant,
    state: TrainState,
    last_step: int,
    rates_at: Callable[[int], Rates],
    take_step: Callable[[Rates], Tensor],
    evaluations: list[Evaluation],
    saver: Saver,
    meter: Meter,
) -> None:
    first_step, history, stop = state.step, attempt.history(), attempt.stop
    measured = {(each.kind, event["step"]) for each in evaluations for event in history.events(each.kind)}
    measured = state.ranks.from_leader(measured)

    def abandonable() -> AbstractContextManager[None]:
        """Compiling can outlast a notice, and until it is done there is nothing new to save."""
        alone = state.ranks.size == 1  # several ranks can stop only where they agree to
        return stop.at_once() if alone and state.compiled and state.step == first_step else nullcontext()

    def stop_if_asked() -> None:
        with state.ranks.together():
            stop.check()

    def save_now(patience_s: float | None = None) -> None:
        with meter.paused("checkpoint"):
            saver.save_now(patience_s)

    def evaluate(evaluation: Evaluation) -> None:
        if evaluation.after_save:
            try:
                save_now(patience_s=0)
            except StoreUnavailable as error:
                log.warning("Training goes on without %s at this step. %s", evaluation.kind, error)
                return
        with meter.paused("evaluation"):
            stop_if_asked()
            began = time.perf_counter()
            try:
                with abandonable():
                    results = evaluation.measure(state.step)
            except Exception as error:
                if state.ranks.size == 1 and not isinstance(error, Diverged):  # the weights are as good as they were
                    save_now()
                raise
            seconds = round(time.perf_counter() - began, 4)
            attempt.journal.append(evaluation.kind, step=state.step, seconds=seconds, **results)

    try:
        while True:
            if state.step == last_step:
                save_now()  # before the last evaluation, so that even a hard crash there loses nothing
            elif saver.due():
                with meter.paused("checkpoint"):
                    saver.start()

            for evaluation in evaluations:
                done_before = state.step == first_step and (evaluation.kind, state.step) in measured
                if evaluation.due(state.step, last_step) and not done_before:
                    evaluate(evaluation)
            if state.step == last_step:
                return

            stop_if_asked()
            meter.enter("first step" if state.step == first_step else "training")
            rates = rates_at(state.step)
            with abandonable():
                loss = take_step(rates)
            meter.record(state.step, rates, loss)
    except Interrupted:
        if state.step > first_step:  # then it came between steps, and the state is whole
            save_now()
        raise
    finally:
        saver.wait()
