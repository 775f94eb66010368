"""Prepares a launch's text on this machine, where that costs less than a GPU's waiting for it."""

from dataclasses import dataclass, replace
from functools import cached_property

from costs.estimate import Workload
from costs.transfer import EGRESS
from nanochat.config import home
from nanochat.data.cache import PATIENCE_S, Cache
from nanochat.data.prepare import Prepared, find_prepared, prepare
from nanochat.data.sources import BUILTIN, Source, is_local
from nanochat.errors import Interrupted, RunFailed, UserError
from nanochat.plan import make_plan
from nanochat.results.tables import dollars, megabytes
from nanochat.spot.preflight import Launch, Preflight
from nanochat.stop import Stop
from nanochat.store.storage import LocalStore, Store, free_bytes, retry
from nanochat.tracking.terminal import Terminal

LEAST_SAVING_USD = 0.01


class Text:
    """The rows of one or more runs, with what the store and this machine have of them."""

    def __init__(self, launch: Launch, store: Store) -> None:
        assert launch.source and launch.work
        self.source, self._work, self._tokenizer, self._store = launch.source, launch.work, launch.tokenizer, store
        self._experiment, self._plan = launch.point.experiment, make_plan(launch.point.experiment)
        self.travels = BUILTIN not in (self.source.data, self.source.val_data)  # a VM's Python has other text
        self.stored = retry(lambda: self._find(store), PATIENCE_S) if self.travels else Prepared()

    @cached_property
    def here(self) -> Prepared:
        return self._find(LocalStore(home()))

    def size(self) -> int:
        """Rows that exist may be longer than the run needs, and they move whole."""
        return next((each.rows_bytes for each in (self.stored, self.here) if each.train), int(self._work.rows_bytes))

    def share(self, terminal: Terminal) -> None:
        cache = Cache(self._store)
        prepare(self.source, self._experiment, self._plan, terminal.progress, cache, self._tokenizer)
        terminal.say(f"Sharing the tokenizer and rows through {self._store.uri}.")
        cache.share()

    def _find(self, store: Store) -> Prepared:
        return find_prepared(store, self.source, self._experiment, self._plan, self._tokenizer)


@dataclass(frozen=True)
class Preparation:
    texts: list[Text]
    download_bytes: int
    upload_bytes: int
    saves_usd: float

    def describe(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in ("download_bytes", "upload_bytes", "saves_usd")}

    def announce(self, terminal: Terminal) -> None:
        terminal.say(
            f"This machine will first prepare the text, which is projected to save {dollars(self.saves_usd)}. It will "
            f"download {megabytes(self.download_bytes)} and upload {megabytes(self.upload_bytes)}, roughly. "
            "--prepare 0 leaves that to the VM."
        )

    def run(self, stop: Stop, terminal: Terminal) -> None:
        try:
            with stop.on_signals(), stop.interruptible(), terminal.showing_progress():
                for text in self.texts:
                    text.share(terminal)
        except Interrupted as error:
            raise Interrupted(f"{error} while the text was being prepared; no job was started") from error
        except UserError as error:
            raise UserError(f"No job was started, since the text cannot be prepared. {error}") from error
        except (RunFailed, OSError) as error:
            raise RunFailed(
                f"No job was started, since preparing the text failed: {str(error).rstrip('.')}. "
                "--prepare 0 leaves it to the VM."
            ) from error


def plan_preparation(
    launches: list[Launch], preflight: Preflight, wanted: bool
) -> tuple[list[Launch], Preparation | None]:
    """The launches, quoted for the rows that their VMs will find in the store, and what to put there first."""
    assert preflight.store
    if not all(each.quotes for each in launches):
        return launches, None
    texts: dict[object, Text] = {}
    as_is, prepared, saves_usd = [], [], 0.0
    for launch in launches:
        assert launch.work
        key = _rows_key(launch)
        text = texts[key] = texts.get(key) or Text(launch, preflight.store)
        as_is.append(preflight.quoted(launch, _left(launch.work, text.stored)))
        after = Prepared(True, True, True, text.size()) if text.travels and not text.stored.whole else text.stored
        prepared.append(preflight.quoted(launch, _left(launch.work, after)))
        saves_usd += (as_is[-1].quotes[0]["cost_usd"] - prepared[-1].quotes[0]["cost_usd"]) / len(launches)

    # Shortest first, or longer rows would serve for them, and their VMs would fetch more.
    lacking = sorted((each for each in texts.values() if each.travels and not each.stored.whole), key=Text.size)
    unmade = [each for each in lacking if not each.here.whole]
    sources = {each.source.identity: each.source for each in unmade}.values()
    saves_usd -= sum(_missing(each) for each in sources if each.data.startswith("s3://")) / 1e9 * EGRESS["aws"][0]
    if not wanted or saves_usd < LEAST_SAVING_USD:
        return as_is, None
    if (needed := sum(map(_missing, sources)) + sum(map(Text.size, unmade))) > (free := free_bytes(home())):
        preflight.note(
            f"Preparing the text here would save {dollars(saves_usd)}, but needs {megabytes(needed)} of disk, and "
            f"{home()} has {megabytes(free)}. The VM will do it, unless you set NANOCHAT_HOME to a larger disk."
        )
        return as_is, None
    download = sum(_missing(each) for each in sources if not is_local(each.data))
    upload = sum(each.size() for each in lacking if not each.stored.train)
    return prepared, Preparation(lacking, download, upload, saves_usd)


def _rows_key(launch: Launch) -> object:
    assert launch.source and launch.work
    experiment = launch.point.experiment
    tokenizer = launch.tokenizer.sha256 if launch.tokenizer else experiment.vocab_size
    shape = experiment.max_seq_len, experiment.eval_tokens, launch.work.text.packed_tokens
    return launch.source.identity, launch.source.packing(experiment), tokenizer, shape


def _left(work: Workload, stored: Prepared) -> Workload:
    text = replace(
        work.text,
        download_bytes=0 if stored.whole else work.text.download_bytes,
        tokenizer_chars=0 if stored.tokenizer else work.text.tokenizer_chars,
        packed_tokens=0 if stored.train else work.text.packed_tokens,
        stored_bytes=stored.rows_bytes,
    )
    return replace(work, text=text)


def _missing(source: Source) -> int:
    return source.train.missing_bytes() + source.validation.missing_bytes()
