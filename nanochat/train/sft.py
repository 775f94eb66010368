"""What `sft` settles before its run starts, and its preview. The run itself is `trainer.py`'s."""

from itertools import groupby, islice
from operator import itemgetter
from typing import Any

from nanochat.config import Execution, Finetuning
from nanochat.data.chat.sources import MIXTURE, ChatSource, find_conversations
from nanochat.data.readers.text_file import Notes
from nanochat.data.sources import is_local
from nanochat.device.ranks import Ranks
from nanochat.errors import UserError
from nanochat.loading import from_newest_whole
from nanochat.store.locations import bucket_opener
from nanochat.text.conversation import render
from nanochat.tracking.terminal import Terminal
from nanochat.train.branch import descendants, origin_at, own_origin, take_over_keys
from nanochat.train.finetune import make_finetune_job
from nanochat.train.job import Job

MOST_CUT_OFF = 10_000  # tokens, that a preview shows
_STYLES = {"read": "dim", "trained": "bold green", "cut off": "yellow"}


def make_job(settings: Finetuning, execution: Execution, ranks: Ranks) -> Job:
    chats = find_conversations(settings, bucket_opener(execution))
    try:
        origin = origin_at(settings.model, execution.store, ranks.leader, execution.mix_code)
    except UserError:
        if job := _without_its_base(chats, execution, ranks):
            return job
        raise
    if execution.run_name and (job := _without_its_base(chats, execution, ranks, origin.parent["id"])):
        return job
    if ranks.leader:
        take_over_keys(origin, execution)
    return make_finetune_job(chats, execution, origin, ranks)


def _without_its_base(chats: ChatSource, execution: Execution, ranks: Ranks, base_id: str | None = None) -> Job | None:
    """A run that has saved needs its base no more. `base_id` is that of the run that now has the base's name."""
    for history in descendants(execution, chats.settings.model):
        if "lr_frac" in (record := history.record)["experiment"] and record["parent"]["id"] != base_id:
            job = make_finetune_job(chats, execution, own_origin(history, execution), ranks, record)
            if execution.run_name or record["name"] == job.derived_name():
                return job
    return None


def preview(settings: Finetuning, execution: Execution, count: int, terminal: Terminal) -> dict[str, Any]:
    """Show the first conversations as the model will see them, and check all of those on this machine."""
    _, (tokenizer, config) = from_newest_whole(settings.model, execution.store, lambda c: (c.tokenizer(), c.config()))
    source, notes, shown = find_conversations(settings, bucket_opener(execution)), Notes(), []
    usable = ((where, messages) for where, messages in source.conversations(notes) if messages)
    most = config.context + MOST_CUT_OFF
    for where, messages in islice(usable, count):
        ids, trained = render(tokenizer, messages, most)
        del ids[most:], trained[most:]
        uses = ["cut off" if at > config.context else "trained" if each else "read" for at, each in enumerate(trained)]
        stretches = [
            {"use": use, "text": tokenizer.decode([token for _, token in group])}
            for use, group in groupby(zip(uses, ids, strict=True), itemgetter(0))
        ]
        targets, length = uses.count("trained"), f"{len(ids):,}" + " or more" * (len(ids) == most)
        terminal.say(f"{where}: {length} tokens, {targets:,} trained" + ", so it is skipped" * (not targets))
        for stretch in stretches:
            terminal.say(f"  {stretch['use']:<9}{stretch['text']!r}", _STYLES[stretch["use"]])
        shown.append({"where": where, "tokens": len(ids), "trained_tokens": targets, "stretches": stretches})
    if settings.data != MIXTURE and is_local(settings.data):
        source.check()
    else:
        notes.warn()
    return {"conversations": shown}
