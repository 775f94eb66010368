"""The bundle of tasks: a folder, a zip or a URL. A zip is read in place, so nothing in it can land on the disk."""

import csv
import io
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from nanochat.config import home, user_path
from nanochat.data.cache import Progress, no_progress
from nanochat.data.readers.text_file import read_text
from nanochat.errors import UserError
from nanochat.evals.core.tasks import FIELDS, Task, read_task
from nanochat.store.storage import atomic_path, fingerprint

PUBLIC_BUNDLE = "https://karpathy-public.s3.us-west-2.amazonaws.com/eval_bundle.zip"
MAX_BYTES = 2**29  # of a download, and of any one file
INDEX, BASELINES = "core.yaml", "eval_meta_data.csv"

AnyPath = Path | zipfile.Path


class BundleUnavailable(UserError):
    """It could not be downloaded."""


def load_tasks(location: str | None, names: Sequence[str], limit: int, progress: Progress = no_progress) -> list[Task]:
    """`names` are labels of the bundle's tasks, or paths of JSONL files; none means all of the bundle."""
    files = [name for name in names if name.lower().endswith((".jsonl", ".ndjson", ".json")) or "/" in name]
    labels = [name for name in names if name not in files]
    tasks = _tasks_in(_open(location or PUBLIC_BUNDLE, progress), labels, limit) if labels or not files else []
    for path in map(user_path, files):
        tasks.append(read_task(_read(path), str(path), path.stem.replace(" ", "_"), limit))
    if len({task.label for task in tasks}) < len(tasks):
        raise UserError("Two tasks have the same name. Rename one.")
    return tasks


def _open(location: str, progress: Progress) -> AnyPath:
    """The bundle's folder that holds its index."""
    path = _download(location, progress) if location.startswith(("http://", "https://")) else user_path(location)
    if path.is_dir():
        found: list[AnyPath] = [*path.glob(INDEX), *path.glob(f"*/{INDEX}")]
    elif archive := _open_zip(path):
        names = sorted(archive.namelist(), key=len)
        found = [zipfile.Path(archive, name) for name in names if name.rpartition("/")[2] == INDEX]
    else:
        raise UserError(f"--eval-bundle {location} is neither a folder nor a whole zip. Give one of those, or a URL.")
    if not found:
        raise UserError(f"{path} holds no {INDEX}, so it is no bundle. Check --eval-bundle.")
    return cast(AnyPath, found[0].parent)


def _tasks_in(bundle: AnyPath, labels: Sequence[str], limit: int) -> list[Task]:
    import yaml

    try:
        entries = {str(entry["label"]): entry for entry in yaml.safe_load(_read(bundle / INDEX))["icl_tasks"]}
        if unknown := [label for label in labels if label not in entries]:
            raise UserError(f"There is no task {unknown[0]!r}. Give a .jsonl file, or any of: {', '.join(entries)}.")
        if not entries:
            raise ValueError("it lists no task")
        baselines, tasks = _baselines(bundle / BASELINES), []
        for label in (label for label in entries if not labels or label in labels):
            entry = entries[label]
            name, kind = f"eval_data/{entry['dataset_uri']}", entry["icl_task_type"]
            shots, delimiter = entry["num_fewshot"][0], entry.get("continuation_delimiter", " ")
            if kind not in FIELDS or type(shots) is not int or shots < 0 or not isinstance(delimiter, str):
                raise ValueError(f"the type, shots or delimiter of {label}; the types are {', '.join(FIELDS)}")
            if ".." in name.split("/"):
                raise UserError(f"{bundle / INDEX} points outside the bundle, at {name}. Move that file into it.")
            path, baseline = bundle / name, baselines.get(label)
            tasks.append(read_task(_read(path), str(path), label, limit, kind, shots, delimiter, baseline))
    except (yaml.YAMLError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"{bundle / INDEX} is malformed ({error}). Each entry of icl_tasks needs label, dataset_uri, "
            "icl_task_type and num_fewshot: [N]."
        ) from error
    return tasks


def _baselines(path: AnyPath) -> dict[str, float]:
    if not path.exists():
        return {}
    try:
        rows = csv.DictReader(io.StringIO(read_text(_read(path), str(path))))
        baselines = {row["Eval Task"].strip(): float(row["Random baseline"]) / 100 for row in rows if row["Eval Task"]}
        if not all(0 <= baseline < 1 for baseline in baselines.values()):
            raise ValueError("a baseline is out of range")
    except (KeyError, TypeError, ValueError, csv.Error) as error:
        raise UserError(
            f"{path} is malformed ({error}). It needs the comma-separated columns `Eval Task` and `Random baseline`, "
            "a percentage below 100."
        ) from error
    return baselines


def _open_zip(path: Path) -> zipfile.ZipFile | None:
    try:
        return zipfile.ZipFile(path)
    except (OSError, RuntimeError, ValueError, zipfile.BadZipFile):
        return None


def _read(path: AnyPath) -> bytes:
    try:
        _check_size(path.stat().st_size if isinstance(path, Path) else path.root.getinfo(path.at).file_size, str(path))
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"The task file {path} cannot be read: {error.strerror}. Check its path.") from error
    except (KeyError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Delete the zip, and fetch it again.") from error


def _check_size(size: int, what: str) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{what} is over the limit of {MAX_BYTES // 2**20} MiB. Use a smaller one.")


def _download(url: str, progress: Progress) -> Path:
    import requests
    from requests.adapters import HTTPAdapter, Retry

    path = home() / "downloads" / f"eval-bundle-{fingerprint(url)}.zip"
    if path.exists():
        return path
    session = requests.Session()
    session.mount("https://", HTTPAdapter(max_retries=Retry(2, backoff_factor=0.5, status_forcelist=(500, 503))))
    try:
        with atomic_path(path) as temporary, session.get(url, stream=True, timeout=(5, 30)) as response:
            response.raise_for_status()
            _check_size(size := int(response.headers.get("Content-Length", 0)), url)
            with temporary.open("wb") as file:
                for chunk in response.iter_content(2**18):
                    file.write(chunk)
                    _check_size(file.tell(), url)
                    progress("download CORE bundle (kB)", file.tell() // 1000, max(size, file.tell()) // 1000)
            if not _open_zip(temporary):
                raise OSError("what came is not a whole zip")
    except OSError as error:
        cause = "no connection" if isinstance(error, requests.ConnectionError) else error
        raise BundleUnavailable(
            f"The CORE bundle cannot be fetched from {url} ({cause}). Check the network, or give --eval-bundle a copy."
        ) from error
    return path
