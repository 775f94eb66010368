"""A named set's shards, from the Hugging Face hub."""

import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path

from nanochat.cloud import skypilot_cluster
from nanochat.data.cache import Progress
from nanochat.errors import HubUnavailable, RunFailed, first_line
from nanochat.stop import clock
from nanochat.store.storage import file_sha256, retry

WORKERS = 8
HUB_PATIENCE_S = 330  # the hub counts requests over five minutes
_DROPPED = ("RemoteProtocolError", "ReadError", "ReadTimeout")  # by name, since the hub chooses its HTTP library
_UNREACHABLE = ("ConnectError", "ConnectTimeout", "ConnectionError")


def download_all(repo: str, paths: Sequence[Path], progress: Progress) -> None:
    """Fetch each missing file from the data set, by its name. A file gets that name only once it verifies."""
    from huggingface_hub.utils import disable_progress_bars  # slow to import, and most runs download nothing

    disable_progress_bars()
    pool = ThreadPoolExecutor(WORKERS)
    try:
        downloads = [
            pool.submit(retry, partial(_download, repo, path), HUB_PATIENCE_S) for path in paths if not path.exists()
        ]
        for done, download in enumerate(as_completed(downloads), 1):
            download.result()
            progress("download shards", done, len(downloads))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def raise_if_busy(error: BaseException | None) -> None:
    """A rate limit, a server's error or a dropped connection passes, so it should not end a run for good."""
    while error:
        status = getattr(getattr(error, "response", None), "status_code", 0)
        if status == 429 or status >= 500:
            clock.beat()  # the wait has a limit of its own
            raise HubUnavailable(f"it answers {status}") from error
        if type(error).__name__ in _DROPPED:
            raise HubUnavailable("the connection dropped") from error
        if type(error).__name__ in _UNREACHABLE and skypilot_cluster():  # a laptop may simply be offline
            clock.beat()
            raise HubUnavailable("it cannot be reached") from error
        error = error.__cause__ or error.__context__


def _download(repo: str, path: Path) -> None:
    from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_url

    hub, folder = HfApi(os.environ.get("HF_ENDPOINT")), path.with_suffix(".partial")
    shutil.rmtree(folder, ignore_errors=True)  # what a killed process has left
    try:
        file = Path(hub.hf_hub_download(repo, path.name, repo_type="dataset", local_dir=folder))
        url = hf_hub_url(repo, path.name, repo_type="dataset", endpoint=hub.endpoint)
        if file_sha256(file) != get_hf_file_metadata(url, retry_on_errors=True).etag:  # the library checks the size
            raise OSError("its checksum is wrong")
        file.replace(path)
    except Exception as error:  # the library has no base class for its errors
        raise_if_busy(error)
        raise RunFailed(
            f"Could not download {path.name} of {repo}: {first_line(error.__cause__ or error)}. Check the network "
            "and the disk, then run the command again to continue; --data builtin needs no network."
        ) from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)
