"""An attempt's append-only record: JSON lines, in numbered segments because object stores cannot append.

`redact` keeps secrets out of it, and out of all else that is printed or stored.
"""

import json
import math
import os
import re
import threading
from collections.abc import Callable
from typing import Any, cast

from nanochat.stop import clock
from nanochat.store.records import EVENT_FIELDS, PHASES, STATUSES, Event, checked, sealed, unsealed
from nanochat.store.storage import Store

FREE_TEXT = {"message", "reason", "reasons", "problem", "traceback", "text"}  # the fields that may quote a secret
RECOVERED = "journal-99999.jsonl"  # the segment for events that could not be stored in their turn
SEGMENT_BYTES = 32 * 1024  # the open segment is written whole at each flush, so this bounds the traffic
FAR_APART_S = 3600  # lines without a checksum are never so far from both of their neighbours

_SECRET_VARIABLE = re.compile(r"SECRET|PASSWORD|(^|_)TOKEN$|API_KEY|ACCESS_KEY|NOTIFY_URL")
_URL_CREDENTIALS = re.compile(r"(?<=://)(?:[^/\s:]*:\S*|[^/\s]+)@")  # a secret key may hold a slash
_SECRET_IN_QUERY = re.compile(
    r"(?i)([?&][\w-]*(?:signature|sig|credential|token|password|secret|api_?key)=)[^&\s'\")]+"
)
_SHORTEST_SECRET = 8  # shorter values, such as "true", would match ordinary text

Line = tuple[int | None, Event | None]  # its number if it has one, and its event unless it is damaged


class Journal:
    """`append` touches only memory, so that the loop never waits for a store."""

    def __init__(self, store: Store, folder: str) -> None:
        self.events: list[Event] = []
        self.listeners: list[Callable[[Event], None]] = []
        self._store, self._folder = store, folder
        self._appending, self._flushing = threading.RLock(), threading.Lock()
        self._segment, self._segment_start, self._stored = 0, 0, 0

    def append(self, kind: str, **values: Any) -> None:
        values = storable(values)
        if kind not in ("heartbeat", "transfer", "warning"):
            clock.beat()
        with self._appending:
            event = cast(Event, {"type": kind, "time": round(clock.now(), 3), **values})
            self.events.append(event)
        for listener in self.listeners:
            listener(event)

    def unstored(self) -> bytes:
        """The lines that the store may lack."""
        start = self._stored
        return format_events(self.events[start:], start)

    def flush(self) -> None:
        """Store every event so far. After an OSError nothing is lost: the next flush tries again."""
        with self._flushing:
            end = len(self.events)
            if end == self._stored:
                return
            lines = format_events(self.events[self._segment_start : end], self._segment_start)
            self._store.extend(f"{self._folder}/journal-{self._segment:05d}.jsonl", lines)
            self._stored = end
            if len(lines) >= SEGMENT_BYTES:
                self._segment, self._segment_start = self._segment + 1, end


def format_events(events: list[Event], first: int = 0) -> bytes:
    """Each line has its number in the journal, so that a missing or repeated one shows."""
    return "".join(json.dumps(sealed({**event, "n": n})) + "\n" for n, event in enumerate(events, first)).encode()


def parse_events(segment: bytes) -> list[Line]:
    lines: list[Line] = []
    for line in filter(bytes.strip, segment.splitlines()):
        try:
            event = checked(unsealed(json.loads(line)), Event, ("type", "time"))
            if any(field not in event for field in EVENT_FIELDS.get(event["type"], ())):
                raise ValueError("it lacks a field")
            if event["type"] == "phase":
                event["name"] = _one_of(PHASES, event["name"])
            if event["type"] == "end":
                event["status"] = _one_of(STATUSES, event["status"])
            lines.append((event.pop("n", None), event))
        except (ValueError, RecursionError):
            lines.append((None, None))
    return lines


def in_order(lines: list[Line], run_folder: str) -> tuple[list[Event], int]:
    """The events of all of a journal's segments, each once, and how many lines are lost."""
    numbered = {number: event for number, event in lines if event and number is not None}
    unnumbered = _of_first_release([event for number, event in lines if event and number is None], run_folder)
    unreadable = sum(number is None for number, _ in lines) - len(unnumbered)
    missing = max(numbered) + 1 - len(numbered) - len(unnumbered) if numbered else 0
    return unnumbered + [numbered[number] for number in sorted(numbered)], max(unreadable, missing)


def _of_first_release(events: list[Event], run_folder: str) -> list[Event]:
    """It wrote no checksums, so only a far-off time shows damage. And it masked whatever equalled a password."""
    kept = []
    for index, event in enumerate(events):
        neighbours = events[max(index - 1, 0) : index] + events[index + 1 : index + 2]
        if len(events) < 3 or any(abs(event["time"] - each["time"]) < FAR_APART_S for each in neighbours):
            kept.append(event)
        if "folder" in event:
            event["folder"] = f"{run_folder}/checkpoints/{event['folder'].rpartition('/')[2]}"
    return kept


def _one_of(words: tuple[str, ...], word: str) -> str:
    """Where the first release masked a word, the likeliest one that fits takes its place."""
    pattern = re.escape(word).replace(r"\*\*\*", ".{8,}")
    if fitting := [word] if word in words else [each for each in words if re.fullmatch(pattern, each)]:
        return fitting[0]
    raise ValueError("it is not a word that a journal has")


def redact(text: str) -> str:
    """For free text, which may quote anything."""
    for name in list(os.environ):
        if _SECRET_VARIABLE.search(name) and len(value := os.environ.get(name, "")) >= _SHORTEST_SECRET:
            text = text.replace(value, "***")
    return _redact_urls(text)


def redact_value(value: str) -> str:
    """For a name, path or setting. Code reads those back, and a weak password may well be part of one."""
    return redact(value) if re.search("(?<!s3)://", value) else _redact_urls(value)


def _redact_urls(text: str) -> str:
    return _SECRET_IN_QUERY.sub(r"\1***", _URL_CREDENTIALS.sub("***@", text))


def storable(value: Any, mask: Callable[[str], str] = redact_value) -> Any:
    """The value without secrets, and without the NaN and infinity that JSON lacks."""
    if isinstance(value, str):
        return mask(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: storable(item, redact if key in FREE_TEXT else mask) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [storable(item, mask) for item in value]
    return value
