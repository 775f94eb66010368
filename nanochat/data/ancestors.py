"""The texts that a run's ancestors have trained on, so that they can be left out of its validation."""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from nanochat.config import Experiment, read_fields
from nanochat.data.cache import Progress
from nanochat.data.files import OpenBucket
from nanochat.data.holdout import BY_POSITION, PUBLISHED, Trained, is_published
from nanochat.data.prepare import keep_trained, one_process_at_a_time
from nanochat.data.sources import find_source
from nanochat.errors import UserError
from nanochat.plan import Plan
from nanochat.store.records import RunRecord
from nanochat.store.run import Run
from nanochat.store.storage import Store


def lineage(record: RunRecord, store: Store) -> Iterator[RunRecord]:
    """The run and its ancestors, as far as the store still has them."""
    yield record
    while parent := record.get("parent"):
        history = Run(store, parent["name"]).read()
        if not history or history.record["id"] != parent["id"]:
            return
        yield (record := history.record)


def ancestors_texts(record: RunRecord, store: Store) -> list[str]:
    """By their names in `Trained`."""
    if "parent" not in record:
        return []
    if "trained" in record["parent"]:
        return record["parent"]["trained"]
    # A record without them is from the time when all but the published sets were split by position.
    known = {each.get("source"): each["experiment"] for each in lineage(record, store)}
    names = []
    for text in filter(None, record["parent"]["texts"]):
        settings = known.get(text, {})
        if "lr_frac" not in settings:  # a fine-tuning's conversations cannot be found again
            published = is_published(settings.get("data", ""), settings.get("val_data"))
            names.append(f"{text}-{PUBLISHED if published else BY_POSITION}")
    return names


def hash_texts(
    names: Iterable[str], records: Iterable[RunRecord], keys: Trained, open_bucket: OpenBucket, progress: Progress
) -> set[str]:
    """Shards are hashed only when first needed. Returns the names of the texts that are no longer in place."""
    # The published sets keep upstream's split, and an import never knew its text.
    missing = {name for name in names if not (name.endswith(PUBLISHED) or name.startswith(("imported", "-")))}
    missing = {name for name in missing if not keys.has(name)}
    for record in records if missing else ():
        for name in [name for name in missing if name.startswith(f"{record.get('source')}-")]:
            with suppress(UserError), one_process_at_a_time():
                experiment: Experiment = read_fields(Experiment, record["experiment"])
                tokens, by_position = Plan(**record["plan"]).tokens, name.endswith(BY_POSITION)
                if (source := find_source(experiment, tokens, open_bucket, by_position)).trained == name:
                    keep_trained(source, keys, progress)
                    missing.remove(name)
    return missing
