"""The package's source: as this process found it, as a commit has it, and as a run keeps it."""

import ast
import difflib
import hashlib
import io
import os
import re
import subprocess
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from functools import cache, lru_cache
from pathlib import Path

from nanochat.config import home
from nanochat.errors import UserError
from nanochat.store.history import AttemptLog
from nanochat.store.imports import among, from_working_folder, reached, reached_in
from nanochat.store.run import Run
from nanochat.store.storage import LocalStore

Files = Mapping[str, bytes]  # by path within the checkout

ROOT = Path(__file__).parents[2]
PACKAGES = ("nanochat", "costs")
# A run's identity is all that these import, directly or not, so a new file counts as soon as training uses it.
_TRAINING = [f"nanochat/train/{name}.py" for name in ("trainer", "branch", "sft")]
# The exceptions, each by name: they only watch a run, keep its records or fetch its files.
_ONLY_WATCH = {
    f"{folder}/{name}.py"
    for folder, names in {
        "nanochat": "__init__ errors footprint loading stop",
        "nanochat/tracking": "terminal views",
        "nanochat/results": "compare series summary",
        "nanochat/train": "claim command meter resolve",
        "nanochat/train/callbacks": "budget checkpoints loss_watch uploads",
        "nanochat/evals": "hugging_face samples",
        "nanochat/evals/core": "bundle evaluate tasks",
        "nanochat/data": "download",
        "nanochat/model": "diagnostics generate probe",
        "nanochat/store": "attempt history journal locations provenance records run storage",
        "costs": "ledger",
    }.items()
    for name in names.split()
}
_LOGGING = re.compile(
    r"(print|diagnose|(log|logger|logging|warnings)\.(debug|info|warn|warning|error|exception|critical)"
    r"|[\w.]*context\.record)\(|\w+ = logging\.getLogger\("
    r"|import (logging|warnings)$|from nanochat\.model\.diagnostics import"
)


def own_source() -> Files:
    """Tracked files, and those that the code imports or names, so that a stray file of keys never goes along."""
    return _survey()[0]


def require_whole_source() -> None:
    """A file that can change the weights must be stored, and only git can say that an unnamed one is no secret."""
    if untracked := _survey()[1]:
        raise UserError(
            f"Training may read {', '.join(untracked[:5])} by a computed name, but git does not track it. "
            "Run `git add` on it so that runs store it, or move it out of that folder."
        )


@cache
def _survey() -> tuple[Files, list[str]]:
    """The files to store, and the names of others that training may read.

    They are read once, at start-up, so that an edit during a run is not taken for the code that is running.
    """
    names = {name for package in PACKAGES for name in _files_at(package)}
    is_installed = ROOT.name in ("site-packages", "dist-packages")  # then its neighbours are not the user's

    @cache
    def read(name: str) -> bytes | None:
        is_ours = name in names or not (is_installed or name.partition("/")[0] in PACKAGES)
        return (ROOT / name).read_bytes() if is_ours and (ROOT / name).is_file() else None

    def find(pattern: str) -> Iterable[str]:
        top = pattern.partition("/")[0]
        return among(names if is_installed or top in ("", "*", *PACKAGES) else _files_at(top))(pattern)

    files = reached(["nanochat/__main__.py"], among(names), read, generous=False)
    possible = reached(_TRAINING, find, read, ends=_ONLY_WATCH, generous=True)
    if tracked := _listed_by_git(*PACKAGES):
        modules = [name for name in files if name.endswith(".py")]
        kept = tracked | _listed_by_git("--cached", "--others", "--exclude-standard", "--", *modules)
        kept |= possible.keys() & _listed_by_git()
        files = {name: data for name in kept if (data := read(name)) is not None}
    # Even if git ignores it, since the run cannot be repeated without it.
    files |= reached(_TRAINING, find, read, ends=_ONLY_WATCH, generous=False) if tracked else possible
    return dict(sorted(files.items())), sorted(possible.keys() - files.keys())


def _files_at(pattern: str) -> set[str]:
    """In the files and folders of the checkout's top that match, less hidden files and Python's caches."""
    paths = (path for top in ROOT.glob(re.sub(r"\*+", "*", pattern)) for path in (top, *top.rglob("*")))
    names = (path.relative_to(ROOT).as_posix() for path in paths if path.is_file())
    return {name for name in names if not re.search(r"/\.|\.pyc$|__pycache__", name)}


def _listed_by_git(*arguments: str) -> set[str]:
    return {os.fsdecode(name) for name in git("ls-files", "-z", *arguments).split(b"\0") if name}


def git(*arguments: str) -> bytes:
    """Its output; nothing if this copy is not a checkout, or the command fails."""
    if not (ROOT / ".git").exists():
        return b""
    try:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, timeout=10, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return b""


def committed_source(commit: str) -> Files | None:
    if not (archive := re.fullmatch("[0-9a-f]+", commit) and git("archive", "--format=zip", commit)):
        return None
    files = _unzip(archive)
    ours = {name: data for name, data in files.items() if name.partition("/")[0] in PACKAGES}
    return ours | _used_in_training(files)


def _used_in_training(files: Files) -> dict[str, bytes]:
    return reached_in(files, _TRAINING, _ONLY_WATCH)


def source_sha256(files: Files) -> str:
    return hashlib.sha256(b"".join(name.encode() + b"\0" + files[name] for name in sorted(files))).hexdigest()


def training_source_sha256(files: Files) -> str:
    """Of what can change the weights, less its comments, docstrings, layout and logging."""
    return _training_sha256(tuple(files.items()))


@lru_cache(8)
def _training_sha256(items: tuple[tuple[str, bytes], ...]) -> str:
    files = dict(items)
    has_our_layout = all(name in files for name in _TRAINING)
    return essence_sha256(_used_in_training(files) if has_our_layout else files)


def essence_sha256(files: Files) -> str:
    kept = {name: _essence(data) if name.endswith(".py") else data for name, data in files.items()}
    return source_sha256({name: data for name, data in kept.items() if data})


class _WithoutLogging(ast.NodeTransformer):
    def visit(self, node: ast.AST) -> ast.AST | None:
        if isinstance(node, ast.Expr | ast.Assign | ast.Import | ast.ImportFrom):
            is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
            return None if is_docstring or _LOGGING.match(ast.unparse(node)) else node
        self.generic_visit(node)
        return None if isinstance(node, ast.If) and not node.body and not node.orelse else node


@cache
def _essence(code: bytes) -> bytes:
    try:
        return ast.unparse(_WithoutLogging().visit(ast.parse(code)) or ast.Pass()).encode()
    except (SyntaxError, ValueError):  # a draft beside modules that are imported by a computed name
        return code


def keep_source(run: Run, files: Files | None = None) -> None:
    """This process's, unless other files are given."""
    files = files or own_source()
    if (name := f"{source_sha256(files)}.zip") not in run.store.sizes(f"{run.folder}/source"):
        run.store.write(f"{run.folder}/source/{name}", _zip(tuple(files.items())))


@cache
def _zip(files: tuple[tuple[str, bytes], ...]) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files:
            archive.writestr(name, data)
    return file.getvalue()


def stored_source(run: Run, sha256: str) -> Files | None:
    """None if the run has not kept it."""
    key = f"{run.folder}/source/{sha256}.zip"
    try:
        if source_sha256(files := _unzip(run.store.read(key))) == sha256:
            return files
    except FileNotFoundError:
        return None
    except (zipfile.BadZipFile, zlib.error, RuntimeError, ValueError, EOFError):
        pass
    raise UserError(f"{run.store.uri}/{key} is damaged. Restore it; another run of the same code has a copy.")


def source_of(run: Run, attempt: AttemptLog) -> Files:
    return source_of_sha256(run, attempt.info["code"]["sha256"])


def source_of_sha256(run: Run, sha256: str) -> Files:
    if files := stored_source(run, sha256):
        return files
    raise UserError(f"{run.name} comes with no stored source. Leave out --stored-code.")


def _unzip(data: bytes) -> Files:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name: archive.read(name) for name in archive.namelist() if not {"", ".."} & set(name.split("/"))}


def unpacked(files: Files) -> Path:
    """A folder from which they can be run."""
    folder = LocalStore(home() / "code" / source_sha256(files)[:16])
    for name, data in files.items():
        if not holds(folder.root, {name: data}):
            folder.write(name, data)
    for name in sorted(from_working_folder(_used_in_training(files))):
        if Path(name).is_file() and not holds(Path(), {name: files[name]}):
            raise UserError(
                f"The run's code would read {name} from the working folder, where it has changed. Restore it from "
                f"{folder.root / name}. Code that finds the file through `Path(__file__)` gets the stored one."
            )
    return folder.root


def holds(folder: Path, files: Files) -> bool:
    return all((folder / name).is_file() and (folder / name).read_bytes() == data for name, data in files.items())


def diff(before: Files, after: Files) -> str:
    """In the form that `git apply` takes."""
    lines: list[str] = []
    for name in sorted({*before, *after}):
        texts = [files.get(name, b"").decode(errors="replace").splitlines(keepends=True) for files in (before, after)]
        labels = [f"{side}/{name}" if name in files else "/dev/null" for side, files in (("a", before), ("b", after))]
        lines += difflib.unified_diff(texts[0], texts[1], labels[0], labels[1])
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
