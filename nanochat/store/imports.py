"""Which of our files some modules need, read from their text so that none has to run."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator

# Every command does this as it starts, and parsing would take many times as long.
_COMMENT = re.compile(r"#(?: |import |from ).*")
_IMPORT = re.compile(r"(?m)(?:^|[:;])[ \t]*(?:from +([\w.]+) +)?import +(\([^)]*|[^\n;#]*)")
_QUOTED = re.compile(r"""["']([\w/.-]*\w\.\w+)["']""")
_COMPUTED = re.compile(r"""(?:import_module|__import__|iter_modules)\((?:f?["']([\w.]+)\.["'{])?""")


def reached(
    roots: Iterable[str],
    names: Collection[str],
    read: Callable[[str], bytes | None],
    *,
    ends: Collection[str] = (),
    generous: bool,
) -> dict[str, bytes]:
    """The roots, the modules that they import and the data files that they name, short of the `ends`.

    An import by a computed name may be of any module in the folder: of all if `generous`, or else of those mentioned.
    """
    found, seen, waiting = {}, {*ends}, [*roots]
    while waiting:
        if (name := waiting.pop()) not in seen:
            seen.add(name)
            if (data := read(name)) is not None:
                found[name] = data
                if name.endswith(".py"):
                    waiting += _needs(name, data.decode(errors="replace"), names, generous)
    return found


def _needs(name: str, text: str, names: Collection[str], generous: bool) -> Iterator[str]:
    package, text = name.split("/")[:-1], _COMMENT.sub("", text).replace("\\\n", " ")
    quoted = _QUOTED.findall(text)
    modules = [each.split(".") for each in quoted if each.startswith("nanochat.")]
    for parent, listed in _IMPORT.findall(text):
        dots = len(parent) - len(parent.lstrip("."))
        base = (package[: len(package) + 1 - dots] if dots else []) + re.findall(r"\w+", parent)
        modules += [base + re.findall(r"\w+", each.split(" as ")[0]) for each in listed.split(",")]
    for parts in modules:
        for end in range(1, len(parts) + 1):
            yield from (f"{'/'.join(parts[:end])}{suffix}" for suffix in (".py", "/__init__.py"))
    for parent in _COMPUTED.findall(text):
        folder = parent.replace(".", "/") or "/".join(package)
        beside = (found for each in names if (found := re.fullmatch(rf"{re.escape(folder)}/(\w+)\.py", each)))
        yield from (each[0] for each in beside if generous or re.search(rf"\b{each[1]}\b", text))
    if files := tuple(f"/{each.rpartition('/')[2]}" for each in quoted if not each.endswith(".py")):
        yield from (each for each in names if each.endswith(files))
