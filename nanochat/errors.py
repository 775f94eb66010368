"""The ways in which a command ends other than by finishing, and their exit codes."""

import re

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_STOPPED = 3  # by a budget or by `nanochat stop`; not 75, so that nothing relaunches it
EXIT_RESUMABLE = 75  # EX_TEMPFAIL

# Only torch's CUDA allocator has a class for it. CUDA, Triton, MPS, cuBLAS, cuDNN and the CPU's say it in words.
_OUT_OF_MEMORY = re.compile("out of memory|STATUS_\\w*ALLOC(ATION)?_FAILED|can't allocate memory|std::bad_alloc")


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the remedy."""


class NoBucketYet(UserError):
    """The first run will make it."""


class RunFailed(Exception):
    """A failure whose message says enough without a traceback."""


class RankLost(RunFailed):
    """Another of the run's processes has gone."""


class Diverged(RunFailed):
    """A loss that has blown up, or a weight or score that is not finite."""

    @classmethod
    def at(cls, what: str, step: int) -> "Diverged":
        return cls(
            f"{what} at step {step}, so the run has failed. Its last checkpoint, if it made one, "
            "is kept. Lower the learning rates or review your change to the model, and start under a new name."
        )


class Exit(Exception):
    """The command has said all there is to say, and ends with this code."""

    def __init__(self, code: int, result: dict[str, object] | None = None) -> None:
        self.code, self.result = code, result


class StoreUnavailable(OSError):
    """Trouble with a store that may well pass."""


class HubUnavailable(StoreUnavailable):
    """The same, with the Hugging Face hub."""


class Interrupted(BaseException):
    """A request to stop. Like KeyboardInterrupt, it passes through `except Exception`."""


class Stopped(Interrupted):
    """A stop after which nothing should relaunch the run."""


class BudgetReached(Stopped):
    """A stop that only a higher limit ends."""


def first_line(error: BaseException) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0][:300]


def is_out_of_memory(error: BaseException | None) -> bool:
    """Also when the compiler has wrapped it."""
    if error is None:
        return False
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    if isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)):
        return True
    return is_out_of_memory(getattr(error, "inner_exception", None) or error.__cause__)


def not_installed(module: str) -> UserError:
    return UserError(
        f"{module} is not installed. `pip install .` in the project's folder installs all that nanochat needs."
    )


def require_format(found: object, supported: int, what: str) -> None:
    if not isinstance(found, int) or found > supported:
        raise UserError(
            f"{what} has format {found!r} and this version reads up to {supported}. "
            "Upgrade nanochat to open it; if no newer version wrote it, it is damaged."
        )
