"""A rule for the compiler: `x + a @ b` becomes one product that adds into x, so `a @ b` is never written or read.

It rewrites whatever the model's code compiles to, so no edit can make it compute something else.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.pattern_matcher import CallFunction, Ignored, KeywordArg, Match, PatternMatcherPass
from torch._inductor.pattern_matcher import register_graph_pattern as rewrites

aten = torch.ops.aten
_RULES = PatternMatcherPass()
_PRODUCT = CallFunction(
    aten.reshape.default, CallFunction(aten.mm.default, KeywordArg("a"), KeywordArg("b")), Ignored()
)


@torch.library.custom_op("nanochat::add_product", mutates_args=["total"])
def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    total.view(len(a), -1).addmm_(a, b)


def _is_residual(match: Match) -> bool:
    """A tensor of the product's shape and type, which its branch has just read."""
    x, total = match.kwargs["x"], match.output_node()
    if not isinstance(x, fx.Node) or len(x.users) < 2 or total.kwargs:
        return False
    values = [each.meta["val"] for each in (*total.all_input_nodes, total)]
    return all(
        each.is_contiguous() and (each.shape, each.dtype) == (values[0].shape, values[0].dtype) for each in values
    )


@rewrites(CallFunction(aten.add.Tensor, KeywordArg("x"), _PRODUCT), _is_residual, pass_dict=_RULES)
def _rewrite(match: Match, x: fx.Node, a: fx.Node, b: fx.Node) -> None:
    def added(x: Tensor, a: Tensor, b: Tensor) -> Any:
        return auto_functionalized(torch.ops.nanochat.add_product.default, total=x.clone(), a=a, b=b)[1]

    match.replace_by_example(added, [x, a, b], run_functional_passes=False)


class AddInProducts(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        _RULES.apply(graph)

    def uuid(self) -> bytes:
        return get_hash_for_files((str(Path(__file__)),))
