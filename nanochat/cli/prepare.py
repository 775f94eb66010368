"""Fetch, tokenize and pack a run's data ahead of time; needs no GPU."""

import argparse
from collections.abc import Mapping

from nanochat.cli.flags import add_settings, read_settings
from nanochat.store.locations import bucket_opener, writable_store
from nanochat.tracking.terminal import Terminal

add_arguments = add_settings


def run(arguments: argparse.Namespace, terminal: Terminal) -> Mapping[str, object]:
    experiment, execution = read_settings(arguments)
    stop = arguments.stop
    with stop.on_signals(), stop.interruptible(), terminal.showing_progress():
        from nanochat.data.cache import Cache
        from nanochat.data.prepare import prepare
        from nanochat.data.sources import find_source
        from nanochat.footprint import check_disk
        from nanochat.plan import make_plan
        from nanochat.train.branch import find_origin

        plan = make_plan(experiment)
        source = find_source(experiment, plan.tokens, bucket_opener(execution))
        if execution.check_fit:
            check_disk(experiment, plan, source)
        terminal.say(source.description)
        store = writable_store(execution)
        cache = Cache(store)
        origin = find_origin(execution) if execution.from_ else None
        tokenizer, seen = (origin.tokenizer, origin.trained) if origin else (None, [])
        result = prepare(source, experiment, plan, terminal.progress, cache, tokenizer, seen).describe()
        if store.remote:
            terminal.say(f"Sharing the tokenizer and rows through {store.uri}.")
            cache.share()
    if not arguments.json:
        terminal.fields(result)
    return result
