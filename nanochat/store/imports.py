"""Which of our files some modules need, read from their text so that none has to run."""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial

# Every command does this as it starts, and parsing would take many times as long.
_COMMENT = re.compile(r"#(?: |import |from ).*")
_IMPORT = re.compile(r"(?m)(?:^|[:;])[ \t]*(?:from +([\w.]+) +)?import +(\([^)]*|[^\n;#]*)")
_MODULE = re.compile(r"""["'](nanochat\.[\w.]+)["']""")
_COMPUTED = re.compile(r"""(?:import_module|__import__|iter_modules)\((?:f?["']([\w.]+)\.["'{])?""")
_FILE = re.compile(r"""((?:open|Path)\(\s*f?)?["'](?:\.\.?/)*(\w(?:[\w/.*-]|\{[^{}]*\})*\.\w+)["']""")
_FOLDER = re.compile(r"""(?:/ |joinpath\(|join\(.*, |Path\()["'](\w[\w/-]*)["']""")
# A path in these is that of a corpus, or lies within a store, unless it is opened as it stands.
_KEEP_FILES = tuple(f"nanochat/{name}" for name in ("data/", "workflows/", "checkpoint.py", "config.py", "presets.py"))
# These name each file that they load, so no other in their folder can matter.
_NAME_ALL = {f"nanochat/model/kernels/{name}.py" for name in ("choice", "referee", "residual")}

Find = Callable[[str], Iterable[str]]  # from a pattern, in which * also matches /, to the files' names


def reached(
    roots: Iterable[str], find: Find, read: Callable[[str], bytes | None], *, ends: Collection[str] = (), generous: bool
) -> dict[str, bytes]:
    """The roots, the modules that they import and the data files that they name, short of the `ends`.

    If `generous`, also all that they may reach by a computed name.
    """
    found, seen, waiting = {}, {*ends}, [*roots]
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            if (data := read(name)) is not None:
                found[name] = data
                if name.endswith(".py"):
                    text, is_generous = _text(data), generous and name not in _NAME_ALL
                    waiting += [*_modules(name, text, find, is_generous), *_data_files(name, text, find, is_generous)]
    return found


def reached_in(files: Mapping[str, bytes], roots: Iterable[str], ends: Collection[str] = ()) -> dict[str, bytes]:
    return reached(roots, among(files), files.get, ends=ends, generous=True)


def among(names: Collection[str]) -> Find:
    return partial(fnmatch.filter, names)


def from_working_folder(files: Mapping[str, bytes]) -> set[str]:
    """The data files that are named by a module which does not know where it is."""
    loose = {name: data for name, data in files.items() if name.endswith(".py") and b"__file__" not in data}
    patterns = (pattern for name, data in loose.items() for pattern in _named(name, _text(data)))
    return {each for pattern in patterns for each in among(files)(pattern) if not each.endswith(".py")}


def _text(code: bytes) -> str:
    return _COMMENT.sub("", code.decode(errors="replace")).replace("\\\n", " ")


def _modules(name: str, text: str, find: Find, generous: bool) -> Iterator[str]:
    package, modules = name.split("/")[:-1], [each.split(".") for each in _MODULE.findall(text)]
    for parent, listed in _IMPORT.findall(text):
        dots = len(parent) - len(parent.lstrip("."))
        base = (package[: len(package) + 1 - dots] if dots else []) + re.findall(r"\w+", parent)
        modules += [base + re.findall(r"\w+", each.split(" as ")[0]) for each in listed.split(",")]
    for parts in modules:
        for end in range(1, len(parts) + 1):
            yield from (f"{'/'.join(parts[:end])}{suffix}" for suffix in (".py", "/__init__.py"))
    for parent in _COMPUTED.findall(text):
        folder = parent.replace(".", "/") or "/".join(package)
        for each in find(f"{folder}/*.py"):
            stem = each.removeprefix(f"{folder}/").removesuffix(".py")
            if stem.isidentifier() and (generous or re.search(rf"\b{stem}\b", text)):
                yield each


def _data_files(name: str, text: str, find: Find, generous: bool) -> Iterator[str]:
    """Those that it names. One that knows where it is may also read any in its folder, or in a folder that it names."""
    patterns = [*_named(name, text), *(f"*/{_pattern(path).rpartition('/')[2]}" for _, path in _FILE.findall(text))]
    if "__file__" in text:
        patterns.append(f"{name.removesuffix('py')}*")
        if generous:
            patterns += [f"{each.rstrip('/')}/*" for each in (name.rpartition("/")[0], *_FOLDER.findall(text)) if each]
    return (each for pattern in patterns for each in find(pattern) if not each.endswith(".py"))


def _named(name: str, text: str) -> list[str]:
    """Patterns for the paths that it may mean as relative to the checkout."""
    all_count = "__file__" in text or not name.startswith(_KEEP_FILES)
    return [_pattern(path) for opened, path in _FILE.findall(text) if all_count or opened]


def _pattern(path: str) -> str:
    return re.sub(r"\{.*?\}", "*", path)
