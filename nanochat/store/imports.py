"""Which of our files some modules need, read from their text so that none has to run."""

import fnmatch
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import cache

# Every command does this as it starts, and parsing would take many times as long.
_COMMENT = re.compile(r"#(?: |import |from ).*")
_IMPORT = re.compile(r"(?m)(?:^|[:;])[ \t]*(?:from +([\w.]+) +)?import +(\([^)]*|[^\n;#]*)")
_MODULE = re.compile(r"""["'](nanochat\.[\w.]+)["']""")  # "nanochat.train.job"
_COMPUTED = re.compile(
    r"""(?:import_module|__import__|iter_modules)\((?:f?["']([\w.]+)\.["'{])?"""
)  # import_module(f"a.{b}")
_FILE = re.compile(r"""["'](?:\.\.?/)*(\w(?:[\w/.*-]|\{[^{}]*\})*\.\w+)["']""")  # "./rates_d{depth}.json"
_OPENS = ("open(", "open(f", "Path(", "Path(f")
_FOLDER = re.compile(r"""(?:/ |joinpath\(|join\(.*, |Path\()["'](\w[\w/-]*)["']""")  # HERE / "configs"
# A path in these is that of a corpus, or lies within a store, unless it is opened as it stands.
_KEEP_FILES = tuple(f"nanochat/{name}" for name in ("data/", "train/", "checkpoint.py", "config.py", "presets.py"))
# These name each file that they load, so no other in their folder can matter.
_NAME_ALL = {f"nanochat/model/kernels/{name}.py" for name in ("choice", "trial", "residual")}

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
    def find(pattern: str) -> list[str]:
        ending = pattern.rpartition("*")[2]  # which spares compiling most patterns
        return [name for name in names if name.endswith(ending) and fnmatch.fnmatchcase(name, pattern)]

    return find


def from_working_folder(files: Mapping[str, bytes]) -> set[str]:
    """The data files that are named by a module which does not know where it is."""
    loose = {name: data for name, data in files.items() if name.endswith(".py") and b"__file__" not in data}
    patterns = (pattern for name, data in loose.items() for pattern in _named(name, _text(data)))
    return {each for pattern in patterns for each in among(files)(pattern) if not each.endswith(".py")}


@cache
def _text(code: bytes) -> str:
    return _COMMENT.sub("", code.decode(errors="replace")).replace("\\\n", " ")


@cache
def _imports(name: str, text: str) -> list[str]:
    package, modules = name.split("/")[:-1], [each.split(".") for each in _MODULE.findall(text)]
    for parent, listed in _IMPORT.findall(text):
        dots = len(parent) - len(parent.lstrip("."))
        base = (package[: len(package) + 1 - dots] if dots else []) + re.findall(r"\w+", parent)
        modules += [base + re.findall(r"\w+", each.split(" as ")[0]) for each in listed.split(",")]
    stems = {"/".join(parts[: end + 1]) for parts in modules for end in range(len(parts))}
    return [f"{stem}{suffix}" for stem in sorted(stems) for suffix in (".py", "/__init__.py")]


def _modules(name: str, text: str, find: Find, generous: bool) -> Iterator[str]:
    yield from _imports(name, text)
    for parent in _COMPUTED.findall(text):
        folder = parent.replace(".", "/") or name.rpartition("/")[0]
        for each in find(f"{folder}/*.py"):
            stem = each.removeprefix(f"{folder}/").removesuffix(".py")
            if stem.isidentifier() and (generous or re.search(rf"\b{stem}\b", text)):
                yield each


def _data_files(name: str, text: str, find: Find, generous: bool) -> Iterator[str]:
    """Those that it names. One that knows where it is may also read any in its folder, or in a folder that it names."""
    patterns = [*_named(name, text), *(f"*/{path.rpartition('/')[2]}" for path, _ in _paths(text))]
    if "__file__" in text:
        patterns.append(f"{name.removesuffix('py')}*")
        if generous:
            patterns += [f"{each.rstrip('/')}/*" for each in (name.rpartition("/")[0], *_FOLDER.findall(text)) if each]
    return (each for pattern in patterns for each in find(pattern) if not each.endswith(".py"))


def _named(name: str, text: str) -> list[str]:
    """Patterns for the paths that it may mean as relative to the checkout."""
    all_count = "__file__" in text or not name.startswith(_KEEP_FILES)
    return [path for path, is_opened in _paths(text) if all_count or is_opened]


@cache
def _paths(text: str) -> list[tuple[str, bool]]:
    """Each quoted file name as a pattern, and whether it is opened as it stands."""
    found = _FILE.finditer(text)
    return [(re.sub(r"\{.*?\}", "*", each[1]), text.endswith(_OPENS, 0, each.start())) for each in found]
