"""What a store holds, and the clearing of its caches."""

import re
from contextlib import ExitStack
from typing import Any

from nanochat.config import home
from nanochat.data.shards import NAMED_SETS
from nanochat.errors import UserError
from nanochat.results.figures import megabytes
from nanochat.results.index import all_summaries
from nanochat.store.locations import UPLOADED_TEXT
from nanochat.store.run import MODELS, RUNS, run_names
from nanochat.store.storage import LocalStore, Store, locked
from nanochat.tracking.terminal import Terminal

CACHES = ("tokenizers", "surveys", "corpora", "rows", "chat-rows", "compiled")

# A store may share its folder or bucket with the user's own things, so only what has our kind of name is deleted.
_KEY = "[0-9a-f]{24}"
_DOWNLOADED = re.compile(
    rf"({'|'.join(NAMED_SETS)}|builtin-{_KEY})/shard_\d+\.(parquet|partial/.+)|s3/{_KEY}(\.\d+)?"
    rf"|eval-bundle-{_KEY}\.zip|mlflow-[0-9a-f]{{32}}/checkpoint/.+"
)


def show_store(store: Store, clear_caches: bool, yes: bool, terminal: Terminal) -> dict[str, Any]:
    kept = [*(f"{RUNS}/{name}" for name in run_names(store)), MODELS, UPLOADED_TEXT] * (not clear_caches)
    caches = {kind: [f"{kind}/{name}" for name in store.folders(kind) if re.fullmatch(_KEY, name)] for kind in CACHES}
    downloads = store.sizes("downloads") if store.uri == str(home()) else {}
    downloads = {name: size for name, size in downloads.items() if _DOWNLOADED.fullmatch(name)}
    parts = {folder: [folder] for folder in kept} | caches
    sizes = {name: sum(sum(store.sizes(each).values()) for each in folders) for name, folders in parts.items()}
    sizes = {name: size for name, size in (sizes | {"downloads": sum(downloads.values())}).items() if size}
    rows = [[name, megabytes(size), "a cache" * (name not in kept)] for name, size in sizes.items()]
    terminal.table([store.uri, "size", ""], [*rows, ["total", megabytes(sum(sizes.values())), ""]])
    if clear_caches and sizes:
        terminal.confirm("Delete these caches?", yes)
        if running := [each["name"] for each in all_summaries(store) if each["status"] == "running"]:
            raise UserError(f"{running[0]} is running, and may be using the caches. Let it end, or stop it.")
        with ExitStack() as held:
            # Every command that works on this machine shares this lock, whichever store it writes to.
            if isinstance(store, LocalStore) and not held.enter_context(locked(store.root, wait=False)):
                raise UserError("Another nanochat command is using the caches. Let it end, or stop it.")
            for folder in (folder for folders in caches.values() for folder in folders):
                store.delete(folder)
            for name in downloads:
                store.remove(f"downloads/{name}")
        terminal.say("The caches are cleared.")
    return {"store": store.uri, "bytes": sizes, "total_bytes": sum(sizes.values()), "cleared": clear_caches}
