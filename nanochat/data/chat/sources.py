"""From `sft --data` to conversations. Every row or field that is left out is reported."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

from nanochat.config import Finetuning, user_path
from nanochat.data import streamed
from nanochat.data.chat import sets
from nanochat.data.chat.cleaning import Conversation, conversation_in
from nanochat.data.chat.columns import ChatColumns
from nanochat.data.files import File, OpenBucket, list_files, local_file, unchanged
from nanochat.data.holdout import VALIDATION
from nanochat.data.marks import by_name, side_of
from nanochat.data.readers import ARROW, JSONL, PARQUET, Reading, format_of, read_records
from nanochat.data.readers.columns import Records, listed, plain
from nanochat.data.readers.text_file import Notes, open_bytes
from nanochat.errors import UserError
from nanochat.store.storage import fingerprint
from nanochat.text.conversation import Message

MIXTURE = "mixture"
MOST_LISTED = 500  # of the rows that cannot be used

Conversations = Iterator[tuple[str, list[Message] | None]]  # each with where it is; None for a row that was skipped


@dataclass(frozen=True)
class ChatSource:
    """The mixture of public sets."""

    location: str  # means the same from anywhere and at any time
    identity: str  # changes when the conversations do; it is known without reading them
    settings: Finetuning

    def by_position(self) -> "ChatSource":
        """As the runs that were split by position have it."""
        return self

    def conversations(self, notes: Notes) -> Conversations:
        """Those to train on."""
        for name, split, _ in sets.MIXTURE:
            files = sets.set_files(name, split, self.settings.chat_sets)
            yield from ((name[0], each) for each in sets.set_conversations(name, files))

    def check(self) -> None:
        """Raise what preparing would, without the need for a tokenizer."""
        for name, split, *_ in (*sets.MIXTURE, *sets.MIXTURE_VALIDATION):
            next(sets.set_records(sets.set_files(name, split, self.settings.chat_sets)), None)


@dataclass(frozen=True)
class OwnSource(ChatSource):
    columns: ChatColumns
    files: Callable[[Notes], Iterator[tuple[str, Records]]]  # each with its name
    literal: Callable[[], ChatSource]  # the same, with no mark heeded
    size: int = 0  # in bytes, roughly
    validation: frozenset[str] = frozenset()  # the files that are named so

    def by_position(self) -> ChatSource:
        return self.literal()

    def conversations(self, notes: Notes) -> Conversations:
        return ((where, each.messages if each else None) for where, each, _ in self.with_sides(notes))

    def with_sides(self, notes: Notes) -> Iterator[tuple[str, Conversation | None, int]]:
        """Once all have been read, raises if some cannot be used and are not to be skipped."""
        bad, count, usable = defaultdict[tuple[str, str], list[str]](list), 0, False
        unseen = dict(self.columns.required)

        for name, records in self.files(notes):
            place = None
            for place, record in records:
                where = f"{name}, {place}"
                for key in record if unseen and isinstance(record, dict) else ():
                    unseen.pop(plain(key), None)
                try:
                    found, usable = conversation_in(record, self.columns, where, notes.add), True
                except ValueError as error:
                    found, count = None, count + 1
                    if count <= MOST_LISTED:
                        bad[name, str(error)].append(place)
                if count > MOST_LISTED and not (usable or self.settings.skip_bad_rows):
                    raise UserError(f"None of the first {MOST_LISTED} rows can be used.\n{_listing(bad, 3)}")
                if found and any(turn["content"] == "" for turn in found.messages[::2]):
                    notes.add("A user's turn is empty, and is used as it is", where)
                yield where, found, VALIDATION if name in self.validation else side_of(record)
            if place is None:
                notes.add("No conversations", name)

        if count and not usable:
            raise UserError(f"None of the {count:,} rows can be used.\n{_listing(bad, 3)}")
        if unseen and usable:
            raise UserError(f"--columns names {listed([*unseen.values()])}, which no row has. Check the spelling.")
        listing = _listing(bad, MOST_LISTED) + f"\n  The first {MOST_LISTED} are listed." * (count > MOST_LISTED)
        if count and not self.settings.skip_bad_rows:
            raise UserError(f"{count:,} row(s) cannot be used. Mend them, or pass --skip-bad-rows.\n{listing}")
        if count:
            notes.add("These rows were skipped", f"\n{listing.removesuffix('.')}")

    def check(self) -> None:
        notes = Notes()
        if sum(messages is not None for _, messages in self.conversations(notes)) < 2:
            raise UserError(f"{self.location} has fewer than two conversations. Add more.")
        notes.warn()


def find_conversations(
    settings: Finetuning, open_bucket: OpenBucket | None = None, literal: bool = False
) -> ChatSource:
    """Check the settings and list what they name. Nothing is read yet."""
    data, columns = settings.data, ChatColumns(settings.columns or None, literal)
    if data == MIXTURE:
        if columns.mapped:
            raise UserError("--columns is for your own conversations. Give --data, or leave it out.")
        return ChatSource(MIXTURE, fingerprint(sets.MIXTURE, sets.MIXTURE_VALIDATION), settings)
    mapped, reading = [columns.mapped] if columns.mapped else [], Reading(columns, settings.encoding, literal)
    again = partial(find_conversations, settings, open_bucket, True)
    if data.startswith(streamed.PREFIX):
        stream = streamed.find_stream(data, "--data", columns)
        name = stream.location
        return OwnSource(name, stream.identity, settings, columns, lambda _: iter([(name, stream.records())]), again)
    if (path := user_path(data)).is_file():  # whatever its ending
        location, files = str(path), [local_file(path)]
    else:
        listing = list_files(data, "--data", reading, open_bucket)
        location, files = listing.location, listing.files
    train, held = (files, []) if literal else by_name(files, location)
    used, validation = {file.name for file in train + held}, frozenset(file.name for file in held)
    files = [file for file in files if file.name in used]
    identities = [file.identity() for file in files]
    read, size = partial(_records_of, files, identities, reading), sum(file.size for file in files)
    sides = [[file.name in validation for file in files]] if held else []
    return OwnSource(
        location, fingerprint(*identities, *mapped, *sides), settings, columns, read, again, size, validation
    )


def _records_of(
    files: list[File], identities: list[str], reading: Reading, notes: Notes
) -> Iterator[tuple[str, Records]]:
    for file in unchanged(files, identities):
        with open_bytes(file.path, file.name) as opened:
            kind = PARQUET if opened.read(4) == b"PAR1" else None
        kind = kind or (named if (named := format_of(file.name)) in ("csv", "tsv", ARROW) else JSONL)
        yield file.name, read_records(file.path, file.name, reading, notes, kind)


def _listing(bad: dict[tuple[str, str], list[str]], most: int) -> str:
    """A line for each file and cause."""
    return "\n".join(
        f"  {name}, {'; '.join(places[:most])}{' and more' * (len(places) > most)}: {cause}."
        for (name, cause), places in islice(bad.items(), most)
    )
