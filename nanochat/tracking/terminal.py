"""The terminal's view: bars with time left on a terminal, plain lines anywhere else."""

import contextlib
import logging
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rich import progress as bars
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from nanochat.errors import UserError
from nanochat.results.core_results import PUBLISHED, core_headline
from nanochat.results.tables import chat_table, core_table, duration, figure
from nanochat.stop import clock
from nanochat.store.journal import redact, redact_value
from nanochat.store.records import Choices, Event, Sample

PLAIN_LINE_EVERY_S = 10.0


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A launcher may close our output before it sends a signal. There is still a checkpoint to save."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def plain(text: object, mask: Callable[[str], str] = redact) -> Text:
    """Text that is only text: no markup, no terminal escapes, no secrets."""
    return Text(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "\N{REPLACEMENT CHARACTER}", mask(str(text))))


class Terminal(logging.Handler):
    def __init__(self, to_stderr: bool = False, quiet: bool = False) -> None:
        super().__init__(logging.INFO)
        self._console = _Console(stderr=to_stderr, highlight=False, quiet=quiet)
        self._errors = _Console(stderr=True, highlight=False)
        for console in (self._console, self._errors):
            if not console.is_terminal:
                console.width = 200
        self._bars: bars.Progress | None = None
        self._tasks: dict[str, bars.TaskID] = {}
        self._began: dict[str, tuple[float, float]] = {}
        self._last_line: dict[str, float] = {}
        self._warned: set[str] = set()
        self.last_step = 0

    def say(self, text: str, style: str = "") -> None:
        self._print(self._console, plain(text), style)

    def complain(self, text: str, style: str = "red") -> None:
        self._print(self._console if self._bars else self._errors, plain(text), style)

    def agrees(self, question: str) -> bool:
        """False where there is no terminal to ask on."""
        if not sys.stdin.isatty():
            return False
        self.say(f"{question} [y/N]", "bold")
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    def confirm(self, question: str, yes: bool) -> None:
        if not (yes or self.agrees(question)):
            no_terminal = f' There is no terminal on which to ask "{question}" Pass --yes.'
            raise UserError("Nothing was done." + no_terminal * (not sys.stdin.isatty()))

    def table(self, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        table = Table(box=None, show_header=any(columns), pad_edge=False)
        for column in columns:
            table.add_column(column, overflow="fold")
        for row in rows:
            table.add_row(*(plain(cell, redact_value) for cell in row))
        self._print(self._console, table, "")

    def fields(self, values: Mapping[str, Any]) -> None:
        self.table(["", ""], [(key, f"{value:,}" if type(value) is int else value) for key, value in values.items()])

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno < logging.WARNING:
            self.say(message)
        elif message not in self._warned:
            self._warned.add(message)
            self.complain(f"warning: {message}", "yellow")

    @contextlib.contextmanager
    def showing_progress(self) -> Iterator[None]:
        if self._console.is_interactive and not self._console.quiet:
            self._bars = bars.Progress(
                bars.TextColumn("{task.description}", markup=False),
                bars.BarColumn(20),
                bars.MofNCompleteColumn(),
                bars.TimeRemainingColumn(),
                bars.TextColumn("{task.fields[detail]}", markup=False),
                console=self._console,
                refresh_per_second=4,
                transient=True,
            )
            self._bars.start()
        try:
            yield
        finally:
            if self._bars:
                with contextlib.suppress(OSError):
                    self._bars.stop()
                self._bars = None

    def progress(self, what: str, done: float, total: float, detail: str = "") -> None:
        clock.beat()
        now, finished = time.monotonic(), done >= total
        began, done_then = self._began.setdefault(what, (now, done))
        if self._bars:
            if what not in self._tasks:
                self._tasks[what] = self._bars.add_task(what, total=total, completed=int(done), detail=detail)
            self._bars.update(self._tasks[what], completed=done, detail=detail)
            if finished:
                self._bars.remove_task(self._tasks.pop(what))
        elif now - self._last_line.setdefault(what, now) >= PLAIN_LINE_EVERY_S or (detail and now == began):
            self._last_line[what] = now
            left = f"  {duration((now - began) * (total - done) / (done - done_then))} left" if done > done_then else ""
            self.say(f"{what} {done:,.0f}/{total:,.0f}{left}  {detail}".rstrip())
        if finished:
            del self._began[what]
            self._last_line.pop(what, None)

    def on_event(self, event: Event) -> None:
        try:
            self._show(event)
        except Exception as error:  # a view must not fail the run
            self.complain(f"warning: A {event['type']} event could not be shown: {error!r}", "yellow")

    def _show(self, event: Event) -> None:
        match event["type"]:
            case "data" if "conversations" in event:
                padding = f"{event['padding']:.0%} padding"
                self.say(f"packed     {event['conversations']:,} conversations in {event['rows']:,} rows ({padding})")
            case "data":
                if "corpus_documents" in event:
                    held_out = f", {size / 1e6:,.2f} MB held out" if (size := event["held_out_bytes"]) else ""
                    documents, size = event["corpus_documents"], event["train_bytes"]
                    self.say(f"corpus     {documents:,} document(s); {size / 1e6:,.2f} MB to train on{held_out}")
                dropped = event["dropped_tokens"] / event["tokens"]
                self.say(
                    f"packed     {event['packed_tokens']:,} tokens of {event['bytes_per_token']:.2f} bytes, "
                    f"{event['epochs']:g} epochs; " + (f"cropping dropped {dropped:.1%}" if dropped else "none dropped")
                )
            case "runtime":
                shown = dict(event) | {"device": f"{event['processes']} x {event['device']}, {event['hardware']}"}
                for choice, reason in event["reasons"].items():
                    self.say(f"{choice:<10} {shown[choice]} ({reason})")
                self.say(f"batch      {event['accumulation']} x {event['micro_batch_rows']} rows a step on each")
            case "resume":
                self.say(f"Resuming from step {event['step']}.", "bold")
            case "step":
                mfu = f"  MFU {event['mfu']:.1%}" if event["mfu"] else ""
                detail = f"loss {event['loss']:.4f}  {event['tok_per_sec']:,.0f} tok/s{mfu}"
                self.progress("step", event["step"], self.last_step, detail)
            case "eval":
                self.say(f"step {event['step']}  val_bpb {figure(event['val_bpb'], '.4f')}", "cyan")
            case "checkpoint":
                saved = f"{event['bytes'] / 1e6:,.0f} MB, {event['seconds']:.1f} s"
                self.say(f"step {event['step']}  checkpoint saved ({saved})")
            case "core":
                header, *rows = core_table(event["tasks"])
                scores = {"CORE, this model": event["core"], **PUBLISHED}
                self.table(header, [*rows, [], *([name, "", f"{score: .4f}", ""] for name, score in scores.items())])
                self.say(f"CORE {core_headline(event)}", "bold")
            case "chat":
                header, *rows = chat_table(event["chat_tasks"])
                self.table(header, rows)
            case "samples":
                self.samples(event["samples"])

    def trials(self, choices: Choices) -> None:
        rows = []
        for trial in choices["attention_trials"] + choices["kernel_trials"]:
            times = "{ms:.2f} ms against {plain_ms:.2f}".format(**trial) if "ms" in trial else "right; not timed"
            outcome = trial.get("problem", times) + ", chosen" * trial.get("chosen", False)
            rows.append([trial["kernel"], trial["layers"], outcome])
        self.table(["kernel", "layers", "forward and backward, and the plain code's"], rows)

    def samples(self, samples: list[Sample]) -> None:
        for sample in samples:
            self.say(f"  {sample['prompt']} -> {sample['text']!r}")

    @staticmethod
    def _print(console: Console, content: RenderableType, style: str) -> None:
        with contextlib.suppress(OSError, ValueError):
            console.print(content, style=style or None, soft_wrap=isinstance(content, Text))
