"""What each kernel of a step reads, writes and computes, and the time that this projects to on an H100."""

import inspect
import math
import re
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor.ir import MultiOutput
from torch._library.custom_ops import OPDEFS
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves, tree_map_only

# The model of time. 798 TFLOP/s is what an H100 SXM is reported to sustain on large products. The other rates are
# assumed: the peaks are twice that in FP8, and 3.35 TB/s. By others' timings, a d12's step would take about 20 ms
# longer with FlexAttention than with FlashAttention 3, and about 45 ms longer with torch's flash kernel.
FLOPS_PER_S = {"bf16": 798e12, "fp8": 1.8 * 798e12, "tf32": 399e12}
BYTES_PER_S = 3.0e12
SPECIAL_PER_S = 3.9e12  # exponentials, roots and divisions
OUR_PRODUCTS = 0.9  # of cuBLAS's speed
LAUNCH_S = 2e-6
EFFICIENCY = 0.808  # the one fitted number: with it, upstream's step, counted in this way, takes its published 0.96 s

PRODUCTS = ("mm", "bmm", "addmm", "addmm_", "baddbmm", "_scaled_mm")
GATHERS, SCATTERS = ("embedding", "index_select", "index", "gather"), ("index_copy_", "index_add_", "scatter_")


class Work(NamedTuple):
    """One kernel's, by its part: products, attention, ours or other."""

    part: str
    name: str
    bytes: float
    flops: float = 0
    precision: str = "bf16"
    in_triton: bool = False  # a product of ours
    special: float = 0  # operations that follow such a product, while the tensor cores wait
    launches: int = 1

    @property
    def seconds(self) -> float:
        """A product hides the traffic of its two operands and its result. Nothing else is hidden."""
        rate = FLOPS_PER_S[self.precision] * (OUR_PRODUCTS if self.in_triton else 1)
        floor = max(self.flops / rate, self.bytes / BYTES_PER_S) + self.special / SPECIAL_PER_S
        return (floor + self.launches * LAUNCH_S) / EFFICIENCY


def size(*values: Any) -> int:
    return sum(x.numel() * x.element_size() for x in tree_leaves(values) if isinstance(x, Tensor))


def precision(x: Tensor) -> str:
    return {1: "fp8", 2: "bf16", 4: "tf32"}[x.element_size()]


def totals(works: list[Work]) -> dict[str, float]:
    sums = defaultdict[str, float](float, {f"{name}_tflop": 0.0 for name in FLOPS_PER_S})
    for work in works:
        for key, value in {
            f"{work.part}_gb": work.bytes / 1e9,
            f"{work.part}_s": work.seconds,
            f"{work.precision}_tflop": work.flops / 1e12,
            "total_gb": work.bytes / 1e9,
            "launches": work.launches,
            "projected_step_s": work.seconds,
        }.items():
            sums[key] += value
    return dict(sums)


class Counting(FakeTensorMode):
    """Notes the work of all that runs on its tensors. A host sync such as `.item()` raises here."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        self.works, self.on, self._depth = list[Work](), False, 0

    def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        counts = self.on and not self._depth
        if counts and func.namespace == "nanochat":  # look inside
            with self:
                return OPDEFS[func.name()]._init_fn(*args, **kwargs or {})
        self._depth += 1
        try:
            result = super().dispatch(func, types, args, kwargs)
        finally:
            self._depth -= 1
        name = func.overloadpacket.__name__
        if counts and func.namespace == "aten" and not (func.is_view or re.search("empty|_unsafe_view", name)):
            self.works += _operator(name, args, result)
        return result

    def launch(self, binary: Any, arguments: dict[str, Any]) -> None:
        """A kernel of ours moves each of its tensors once, and a `table` twice. A product has x, weight and out."""
        tensors, name = dict(arguments), f"{_caller()} {binary.name}"
        if is_product := "weight" in tensors:
            x, weight, out = (tensors.pop(each) for each in ("x", "weight", "out"))
            results, tile = len(x) * len(weight), arguments["ROWS"] * 256
            found = re.findall(
                r"(?:math\.(?:exp|r?sqrt)|arith\.divf|tanh\.).* tensor<([\dx]+)xf32>", binary.asm["ttir"]
            )
            special = results / tile * sum(math.prod(map(int, shape.split("x"))) for shape in found)
            flops = 2 * results * x.size(1)
            self.works.append(Work("products", name, size(x, weight, out), flops, precision(x), True, special))
        self.works.append(Work("ours", name, size(tensors, tensors.get("table")), launches=not is_product))

    def scheduled(self, region: str, nodes: list[Any]) -> list[Work]:
        """Of a compiled graph. Attention is left to `attention`, which knows its windows."""
        outer, self.works = (self.works, self.on), []
        for node in (each for each in nodes if not isinstance(each.node, MultiOutput)):  # which only name results
            call = getattr(node.node, "fx_node", None)
            target = str(call.target) if call else ""
            if target.startswith(("nanochat.", *(f"aten.{name}." for name in PRODUCTS))):
                self._replay(call)
            elif not (node.is_template() or re.search("attn|attention", target)):
                self.works.append(Work("other", f"compiled {region}", node.bytes))
        works, (self.works, self.on) = self.works, outer
        return works

    def _replay(self, call: Any) -> None:
        values = torch.fx.node.map_arg((call.args, call.kwargs), lambda each: each.meta["val"])
        with self, torch.no_grad():
            args, kwargs = tree_map_only(
                Tensor, lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype), values
            )
            self.on = True
            call.target(*args, **kwargs)


def attention(config: Any, rows: int, passes: int) -> list[Work]:
    """Two products forward and five backward, over the keys that each query sees; four tensors and then eight."""
    works = []
    for layer in range(config.depth):
        pairs = sum(min(position, config.window(layer)) + 1 for position in range(config.context))
        moved = 2 * rows * config.context * 6 * (config.heads + config.kv_heads) * config.head_dim
        works.append(Work("attention", "attention", moved, 14 * rows * pairs * config.width, launches=2 * passes))
    return works


def _operator(name: str, args: Any, result: Any) -> list[Work]:
    where = f"{_caller()} {name}"
    if name in PRODUCTS:
        added, (a, b) = (args[:1], args[1:3]) if "add" in name else ((), args[:2])
        product = Work("products", where, size(a, b, result), 2 * result.numel() * a.size(-1), precision(a))
        if name.endswith("_"):  # the product reads what it adds to
            return [product, Work("ours", where, size(added), launches=0)]
        return [product, *(Work("other", where, 3 * size(each)) for each in added)]  # which is first copied
    if name in GATHERS:
        moved = 2 * size(result)
    elif name in SCATTERS:
        moved = (2 + ("add" in name)) * size(args[3])
    elif name.endswith(("_like", "zeros")):
        moved = size(result)
    else:
        moved = size(args) if name == "copy_" else size(args, result)
    return [Work("other", f"eager {where}", moved)]


def _caller() -> str:
    frame: Any = inspect.currentframe()
    while frame and not re.match(r"nanochat\.(?!.*\.product$)", frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return f"{frame.f_globals['__name__'].rpartition('.')[2]}.{frame.f_code.co_name}" if frame else "autograd"
