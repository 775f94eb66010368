"""Compiles for a GPU that is not here, and runs nothing. It rests on private names of torch 2.13.

Dynamo and AOTAutograd trace on the CPU. Each graph then moves to a fake CUDA device, Inductor writes its kernels, and
Triton and ptxas build them.
"""

import copy
import re
import subprocess
import tempfile
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import torch.nn.attention.flex_attention as flex
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.debug import DebugContext
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget

GPU = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    warp_size=32,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=2**16,
    shared_memory_per_block_optin=227 * 2**10,
    shared_memory_per_multiprocessor=228 * 2**10,
    L2_cache_size=50 * 2**20,
    total_memory=80 * 2**30,
)


class Lowered(NamedTuple):
    nodes: list[Any]  # Inductor's schedule: its own kernels, and its calls to others
    binaries: list[Any]


def compile_launches_for(capability: int, on_launch: Callable[[Any, dict[str, Any]], None]) -> None:
    """From now on a Triton kernel's launch only builds it, and reports the binary and the arguments by name."""
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps one target for each device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)

    def build(kernel: Any, *args: Any, **options: Any) -> None:
        with unset_fake_temporarily():
            binary = _launch(kernel, *map(_with_an_address, args), **options | {"warmup": True})
        on_launch(binary, dict(zip(kernel.arg_names, args, strict=False)))

    triton.JITFunction.run = build


_launch = triton.JITFunction.run


def _with_an_address(value: Any) -> Any:
    """Triton specialises a kernel on the alignment of its pointers."""
    if isinstance(value, torch.Tensor):
        return torch.empty(32, dtype=value.dtype)[value.storage_offset() % 16 :]
    return value


def resources(binary: Any) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    used = {name: int(value) for name, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    return {
        "registers": used["REG"],
        "warps": binary.metadata.num_warps,
        "shared_bytes": binary.metadata.shared,
        "spilled_bytes": used["STACK"] + used["LOCAL"],
    }


def can_launch(binary: Any) -> bool:
    """ptxas itself keeps the registers within an H100's."""
    fits = binary.metadata.shared <= H100.shared_memory_per_block_optin
    return bool(fits and binary.metadata.num_warps * H100.warp_size <= H100.max_threads_per_block)


def pretend_to_have_an_h100() -> None:
    for owner, name, answer in (
        (torch.cuda, "get_device_properties", H100),
        (torch.cuda, "get_device_capability", (9, 0)),
        (torch.cuda, "current_device", 0),
        (CudaInterface, "get_device_properties", H100),
        (CudaInterface.Worker, "get_device_properties", H100),
        (CudaInterface, "get_compute_capability", 90),
        (CudaInterface, "current_device", 0),
    ):
        patch.object(owner, name, return_value=answer).start()
    patch("torch.utils._triton.triton_hash_with_backend", return_value="").start()
    patch("torch._inductor.scheduler.has_triton", return_value=True).start()
    patch("torch._inductor.runtime.triton_helpers.set_driver_to_gpu").start()

    def with_backward(*args: Any, options: Any = flex._apply_kernel_options) -> Any:
        return options(*args) | {"OUTPUT_LOGSUMEXP": torch.is_grad_enabled()}  # which a CPU would leave out

    patch.multiple(flex, _validate_device=lambda *_: None, _apply_kernel_options=with_backward).start()
    config.force_disable_caches, config.joint_graph_constant_folding, config.shape_padding = True, False, False
    config.compile_threads, config.use_static_cuda_launcher = 1, False


def lower(traced: Any, inputs: list[Any], is_backward: bool, is_inference: bool) -> Lowered:
    """One of AOTAutograd's graphs, as Inductor would build it for an H100."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    graph = _on_gpu(traced, mode)
    with (
        torch._guards.tracing(torch._guards.TracingContext(mode)),
        # The method wants a CUDA guard, which a CPU build lacks; the operator does not.
        patch.object(FakeTensor, "copy_", lambda self, other: torch.ops.aten.copy_.default(self, other)),
        unset_fake_temporarily(),
        torch.no_grad(),
        V.set_fake_mode(mode),
        DebugContext(),
    ):
        fakes = [_fake(x, mode) for x in inputs]
        FakeTensorProp(graph, mode=mode).propagate_dont_convert_inputs(*fakes)
        compile_fx.record_original_output_strides(graph)
        if kept := traced.graph.output_node().meta.get("user_visible_output_idxs"):
            graph.graph.output_node().meta["user_visible_output_idxs"] = kept
        compile_fx._recursive_post_grad_passes(graph, is_inference=is_inference)
        lowering: Any = GraphLowering(graph, fakes, mode.shape_env, is_backward=is_backward, is_inference=is_inference)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*fakes)
            code = lowering.codegen()[0].value
            nodes = [node for node in lowering.scheduler.nodes if "Nop" not in type(node).__name__]
            for node in nodes:
                node.bytes = int(node.get_read_write_buffers_sizes())  # it can be asked only in here
    return Lowered(nodes, _build(code))


def _fake(x: torch.Tensor, mode: FakeTensorMode) -> torch.Tensor:
    with unset_fake_temporarily(), mode:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=GPU)


def _on_gpu(traced: Any, mode: FakeTensorMode) -> Any:
    graph = torch.fx.GraphModule(traced, copy.deepcopy(traced.graph))
    for name, child in list(graph.named_children()):  # FlexAttention's score and mask functions
        setattr(graph, name, _on_gpu(child, mode))
    for node in graph.graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate(
            (node.args, node.kwargs), lambda value: GPU if isinstance(value, torch.device) else value
        )
        value = tree_map_only(torch.Tensor, lambda x: _fake(x, mode), node.meta.get("val"))
        node.meta = {"val": value} if "val" in node.meta else {}
    view_to_reshape(graph)
    graph.recompile()
    return graph


def _build(code: str) -> list[Any]:
    """Every configuration of every kernel, as the first call on a GPU would."""
    binaries: list[Any] = []

    def compile_kernel(_: Any, name: str, source: str, device_str: str) -> None:
        kernel = getattr(PyCodeCache.load(source), name)
        kernel._precompile_worker()
        binaries.extend(result.kernel for result in kernel.compile_results)

    calls = re.findall(r"= (async_compile\.triton\('\w+', '''.*?''', device_str='cuda'\))", code, re.DOTALL)
    with patch.object(AsyncCompile, "triton", compile_kernel), unset_fake_temporarily():
        for call in calls:
            eval(call, {"async_compile": AsyncCompile()})
    return binaries
