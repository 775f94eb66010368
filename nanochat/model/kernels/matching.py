"""Whether a kernel computes what the user's method does, by the operations of both passes on the meta device.

Two functions with equal operations compute the same whatever their inputs' values. Comparing numbers cannot show that:
it misses a change as small as rounding, a clamp that random inputs never reach, and a parameter that starts neutral.
"""

import gc
import re
import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from nanochat.errors import first_line
from nanochat.model.fusable import plain_method, set_stand_in
from nanochat.model.gpt import GPT, ModelConfig
from nanochat.store.storage import fingerprint

META = torch.device("meta")
ROWS = 7919  # no other dimension has this size, so it shows which arguments have one entry for each row


@dataclass
class Match:
    """Modules whose method runs the same code on the same shapes, so that one verdict serves them all."""

    modules: list[str]
    arguments: tuple[Any, ...] = ()  # on the meta device
    digest: str = ""
    problem: str | None = None

    @property
    def layers(self) -> str:
        numbers = [found[0] for name in self.modules if (found := re.search(r"\d+", name))]
        return ",".join(numbers) if numbers and len(numbers) == len(self.modules) else "all"


def matches(config: ModelConfig, dtype: torch.dtype, owner: str, name: str, definition: Any) -> list[Match]:
    """For the fusable method of that class and name."""
    method, found, problems = f"{owner}.{name}", dict[str, Match](), dict[str, str | None]()

    def spy(path: str, module: nn.Module, *args: Any) -> Any:
        calls.append((path, module, args))
        return plain_method(module, name)(module, *args)

    try:
        model, calls = _meta_model(config, dtype), list[tuple[str, nn.Module, Any]]()
        for path, module in model.named_modules():
            if type(module).__name__ == owner:
                set_stand_in(module, name, partial(spy, path))
        _training_pass(model, loss_only=owner == "GPT")
        for path, module, args in calls:
            theirs = _Trace(plain_method(module, name), module, args)
            if (key := theirs.digest + theirs.code) not in problems:
                problems[key] = _difference(method, theirs, definition, module, args)
            found.setdefault(problems[key] or key, Match([], _fresh(args), key, problems[key])).modules.append(path)
    except Exception as error:
        return [Match([], problem=f"it cannot be compared with {method} ({first_line(error)})")]
    paths = [path for match in found.values() for path in set(match.modules)]
    if not paths or len(paths) > len(set(paths)):
        return [Match([], problem=f"the model must mark {method} @fusable, and call it in one way")]
    return list(found.values())


def attention_inputs(config: ModelConfig, dtype: torch.dtype) -> Match:
    """q, k and v as the first layer gives them to its kernel. They are dense if the model cannot run without values."""
    shapes = [(ROWS, config.context, heads, config.head_dim) for heads in (config.heads, *[config.kv_heads] * 2)]
    seen = [tuple(torch.empty(shape, dtype=dtype, device=META, requires_grad=True) for shape in shapes)]
    with suppress(Exception):
        model = _meta_model(config, dtype)
        model.kernel = lambda q, k, v, window: seen.append((q, k, v)) or q  # type: ignore[func-returns-value]
        _training_pass(model)
    return Match([], _fresh(seen[:2][-1]), repr(list(map(_layout, seen[:2][-1]))))


def _layout(x: Tensor) -> str:
    return f"{x.shape} {x.stride()} {x.dtype} {x.requires_grad}"


def like(x: Tensor, rows: int = ROWS, device: torch.device = META) -> Tensor:
    """An empty tensor that is laid out as x is."""
    shape = [rows if side == ROWS else side for side in x.shape[:1]] + list(x.shape[1:])
    return torch.empty_strided(shape, x.stride(), dtype=x.dtype, device=device, requires_grad=x.requires_grad)


def _fresh(args: Any) -> Any:
    return tree_map_only(Tensor, like, args)


def _meta_model(config: ModelConfig, dtype: torch.dtype) -> GPT:
    with META:
        return GPT(config).place(META, dtype, lambda q, k, v, window: q.clone()).train()


@torch.enable_grad()
def _training_pass(model: GPT, loss_only: bool = False) -> None:
    tokens = torch.empty(ROWS, model.config.context, dtype=torch.long, device=META)
    hidden = torch.empty(*tokens.shape, model.config.width, dtype=model.dtype, device=META, requires_grad=True)
    model.summed_loss(hidden, tokens) if loss_only else model(tokens)


def _difference(method: str, theirs: "_Trace", definition: Any, module: nn.Module, args: Any) -> str | None:
    if theirs.digest != (ours := _Trace(definition, module, args)).digest:
        new = ", ".join(sorted(each for each in theirs.operators - ours.operators if "backward" not in each))
        return f"{method} " + (f"uses {new}, which it does not" if new else "computes something else")
    return f"{method} stores something as it runs, which it would not" if theirs.has_side_effects else None


class _Trace(TorchDispatchMode):
    """Names each operation by a hash of all that led up to it, so that their order does not matter."""

    def __init__(self, function: Callable[..., Any], module: nn.Module, arguments: Any) -> None:
        super().__init__()
        code, attributes, profiler = set[CodeType](), _attributes(module), sys.getprofile()

        def note(frame: FrameType, event: str, _: Any) -> None:
            if frame.f_globals.get("__name__", "").startswith(("nanochat.", type(module).__module__)):
                code.add(frame.f_code)

        sys.setprofile(note)
        try:
            self.digest = self._run(function, module, _fresh(arguments))
        finally:
            sys.setprofile(profiler)
        self._names.clear()
        if self._made:
            gc.collect()
        self.code = fingerprint(sorted(map(_instructions, code)))  # with branches that only a real device takes
        rebound = any(attributes.get(key) is not value for key, value in _attributes(module).items())
        self.has_side_effects = bool(self._made) or rebound  # such as keeping an activation for a later penalty

    def _run(self, function: Callable[..., Any], module: nn.Module, args: Any) -> str:
        self.operators, self._steps, self._made = set[str](), list[str](), weakref.WeakSet(_tensors(args))
        leaves = [*_tensors(args), *module.parameters()]
        self._names = {leaf: f"{index} {_layout(leaf)}" for index, leaf in enumerate(leaves)}  # by identity
        with torch.enable_grad(), self:
            outputs = tree_leaves(function(module, *args))
            inputs = [leaf for leaf in leaves if leaf.requires_grad]
            grads = torch.autograd.grad(outputs, inputs, [each.detach() for each in outputs], allow_unused=True)
        return fingerprint(sorted(self._steps), self._named([outputs, grads]))

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        self.operators.add(operator.overloadpacket.__name__)
        self._steps.append(step := fingerprint(str(operator), self._named([args, kwargs])))
        self._made.update(each for each in _tensors(result) if each not in self._names)
        self._names |= {tensor: f"{step} {index}" for index, tensor in enumerate(_tensors(result))}
        return result

    def _named(self, values: Any) -> str:
        """A tensor from elsewhere, such as a buffer, equals only itself."""
        return repr(tree_map_only(Tensor, lambda tensor: self._names.setdefault(tensor, str(id(tensor))), values))


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]


def _attributes(module: nn.Module) -> dict[tuple[str, str], Any]:
    return {(path, name): value for path, each in module.named_modules() for name, value in vars(each).items()}


def _instructions(code: CodeType) -> str:
    """Without comments and line numbers."""
    constants = [_instructions(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    return repr([code.co_code, code.co_names, constants])
