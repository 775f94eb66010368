"""The ways in which a command ends other than by finishing, and their exit codes."""

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_STOPPED = 3  # by a budget; not 75, so that nothing relaunches it
EXIT_RESUMABLE = 75  # EX_TEMPFAIL


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the remedy."""


class RunFailed(Exception):
    """A failure whose message says enough without a traceback."""


class RankLost(RunFailed):
    """Another of the run's processes has gone."""


class Diverged(RunFailed):
    """A loss, weight or score that is not finite."""

    @classmethod
    def at(cls, what: str, step: int) -> "Diverged":
        return cls(
            f"{what} is not finite at step {step}, so the run has failed. Its last good checkpoint, if it made one, "
            "is kept. Lower the learning rates or review your change to the model, and start under a new name."
        )


class Exit(Exception):
    """The command has said all there is to say, and ends with this code."""

    def __init__(self, code: int, result: object = None) -> None:
        self.code, self.result = code, result


class StoreUnavailable(OSError):
    """Trouble with a store that may well pass."""


class Interrupted(BaseException):
    """A request to stop. Like KeyboardInterrupt, it passes through `except Exception`."""


class BudgetReached(Interrupted):
    """A stop that only a higher limit ends."""


def first_line(error: BaseException) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0][:300]


def require_format(found: object, supported: int, what: str) -> None:
    if not isinstance(found, int) or found > supported:
        raise UserError(
            f"{what} has format {found!r} and this version reads up to {supported}. Upgrade nanochat to open it."
        )
