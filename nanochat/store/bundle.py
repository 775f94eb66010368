"""A module of ours and all that it imports, as one flat package that runs without `nanochat` installed."""

import ast
import importlib
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import packages_distributions, version
from importlib.util import resolve_name
from pathlib import Path
from types import ModuleType

from nanochat.errors import UserError
from nanochat.store.imports import reached_in
from nanochat.store.source import Files, source_sha256

# The real one registers an operator with torch, and a second copy would replace ours.
_STAND_INS = {"nanochat/model/diagnostics.py": b'def diagnose(name, value):\n    """Only training keeps metrics."""\n'}
_providers = cache(packages_distributions)
_scratch = cache(tempfile.TemporaryDirectory)  # lasts, since a loaded model may import more when it is called


@dataclass(frozen=True)
class Bundle:
    entry: str  # its module's name within the package
    files: dict[str, bytes]  # nanochat/model/gpt.py becomes model_gpt.py
    originals: Files
    libraries: set[str]  # what they import at their top

    @property
    def package(self) -> str:
        """Named for its content, so that one process can hold models of different code."""
        return f"nanochat_{source_sha256(self.files)[:16]}"

    def write(self, folder: Path) -> Path:
        folder.mkdir(exist_ok=True)
        for name, code in self.files.items():
            (folder / name).write_bytes(code)
        return folder

    @contextmanager
    def imported(self) -> Iterator[ModuleType]:
        folder = _scratch().name
        self.write(Path(folder, self.package))
        importlib.invalidate_caches()
        sys.path.insert(0, folder)
        try:
            yield importlib.import_module(f"{self.package}.{self.entry}")
        finally:
            sys.path.remove(folder)

    def requirements(self) -> list[str]:
        """Pinned to what is installed, less a build's label such as +cpu, which no index has."""
        providers = _providers()
        if homeless := sorted(self.libraries - providers.keys()):
            raise UserError(
                f"The model's code imports {homeless[0]}, which is no installed package and so cannot go with it. "
                "Move that module into nanochat/, or install it with pip."
            )
        names = {min(providers[library], key=len) for library in self.libraries}  # mlflow, not its parts
        return [f"{name}=={version(name).partition('+')[0]}" for name in sorted(names)]


def bundle(source: Files, module: str) -> Bundle:
    """Only the lines that import our own modules are rewritten."""
    files, originals, libraries, waiting = {}, {}, set[str](), [module]
    while waiting:
        name = waiting.pop()
        if not (path := _path(source, name)):
            raise UserError(f"The model's code imports {name}, which git ignores or which is missing. Restore it.")
        if path in originals:
            continue
        originals[path] = code = _STAND_INS.get(path, source[path])
        tree, lines = ast.parse(code), code.splitlines(keepends=True)
        imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in sorted(imports, key=lambda node: (node.lineno, node.col_offset), reverse=True):
            statements = list(_relocate(node, path, source))
            waiting += [needed for _, needed in statements if _is_ours(needed)]
            if any(_is_ours(needed) for _, needed in statements):
                first, end = node.lineno - 1, node.end_lineno or node.lineno
                rewritten = "; ".join(statement for statement, _ in statements).encode()
                lines[first:end] = [lines[first][: node.col_offset] + rewritten + lines[end - 1][node.end_col_offset :]]
            if node in tree.body:
                libraries |= {needed.partition(".")[0] for _, needed in statements}
        files[f"{_flat(name)}.py"] = b"".join(lines)
    others = {name: b"" for name in source if not name.endswith(".py")}
    if data := sorted(others.keys() & reached_in(others | originals, originals)):
        raise UserError(f"The model's code reads {data[0]}, which cannot go with it. Put its values in a module.")
    return Bundle(_flat(module), files, originals, libraries - sys.stdlib_module_names - {"nanochat"})


def _relocate(node: ast.Import | ast.ImportFrom, path: str, source: Files) -> Iterator[tuple[str, str]]:
    """The statements that take this one's place, each with the module that it needs."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            if _is_ours(alias.name) and not alias.asname:
                raise UserError(f"{path} has `import {alias.name}`, which cannot be moved. Write `from ... import`.")
            moved = f"from . import {_flat(alias.name)} as {alias.asname}"
            yield moved if _is_ours(alias.name) else f"import {ast.unparse(alias)}", alias.name
        return
    parent = resolve_name("." * node.level + (node.module or ""), path.rpartition("/")[0].replace("/", "."))
    modules = [alias for alias in node.names if _path(source, f"{parent}.{alias.name}")]
    for alias in modules:
        needed = f"{parent}.{alias.name}"
        yield f"from . import {_flat(needed)} as {alias.asname or alias.name}", needed
    if names := [ast.unparse(alias) for alias in node.names if alias not in modules]:
        yield f"from .{_flat(parent)} import {', '.join(names)}", parent


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "nanochat"


def _path(source: Files, module: str) -> str | None:
    stem = module.replace(".", "/")
    return next((path for path in (f"{stem}.py", f"{stem}/__init__.py") if path in source), None)


def _flat(module: str) -> str:
    return module.removeprefix("nanochat.").replace(".", "_")
