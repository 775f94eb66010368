"""The places in the model where a fused kernel may stand in for the plain code. `kernels/choice.py` decides."""

from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

Method = TypeVar("Method", bound=Callable[..., Any])


def fusable(method: Method) -> Method:
    """Only training uses the stand-in, so every score and sample comes from the plain code."""
    slot = _slot(method.__name__)

    @wraps(method)
    def run(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        stand_in = getattr(module, slot, None) if torch.is_grad_enabled() else None
        return (method if stand_in is None else stand_in)(module, *args, **kwargs)

    return cast(Method, run)


def handed_on(x: Tensor) -> Tensor:
    """x itself, as a result of the compiled code that calls this. A plain `return x` would go round that code."""
    return _HandedOn.apply(x) if x.requires_grad else x


class _HandedOn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def set_stand_in(module: nn.Module, method: str, stand_in: Callable[..., Any] | None) -> None:
    setattr(module, _slot(method), stand_in)


def plain_method(module: nn.Module, method: str) -> Callable[..., Any]:
    """As the user wrote it. It takes the module first, as a stand-in does."""
    return getattr(type(module), method).__wrapped__


def _slot(method: str) -> str:
    return f"fused_{method}"
