"""Run with `no_driver.c` preloaded: the trainer on fake CUDA tensors, and its attention compiled for an H100.

`fake_cuda.py steps CONFIG...` and `fake_cuda.py compile` each print one JSON line.
"""

import copy
import ctypes
import json
import sys
from collections import Counter
from types import SimpleNamespace

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from contracts.config import Config
from trainer.fit.allocations import Allocations
from trainer.layout.paths import TokenPath
from trainer.layout.tree import Tree
from trainer.model.flex import FlexPlan

GPU = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    gcnArchName="",
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)


def pretend():
    answers = {
        "is_available": False,  # or fake tensors would open a real context
        "is_initialized": True,
        "_lazy_init": None,
        "manual_seed_all": None,
        "current_device": 0,
        "device_count": 1,
        "_exchange_device": 0,
        "_maybe_exchange_device": 0,
        "get_device_properties": H100,
        "get_device_capability": (9, 0),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    FakeTensorMode.avoid_device_init = True
    torch._C._ensureCUDADeviceGuardSet()
    ctypes.c_int.in_dll(ctypes.CDLL(None), "gpus").value = 127


class Collectives(Allocations):
    def __init__(self):
        super().__init__()
        self.calls, self.bytes = Counter(), Counter()

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "c10d":
            kind = next(kind for kind in ("allreduce", "allgather", "reduce_scatter") if kind in operator.name())
            tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
            assert {each.device for each in tensors} == {GPU}, "NCCL takes no other tensors"
            self.calls[kind] += 1
            self.bytes[kind] += tensors[0].nbytes
        return super().__torch_dispatch__(operator, types, arguments, keywords)


def shaped_attention(query, *_, **__):
    """For the start-up check. torch's own asks the driver which kernel to take."""
    return torch.empty_like(query)


def steps(*configs):
    from trainer.fit import trace
    from trainer.model import attention, verify

    for name in ("Stream", "Event", "current_stream", "stream", "synchronize"):  # FSDP's
        setattr(torch.cuda, name, getattr(torch.cpu, name))
    verify._flex_works = lambda *_: True  # it compares values
    torch.nn.functional.scaled_dot_product_attention = attention.scaled_dot_product_attention = shaped_attention
    found = []
    for config in (Config.model_validate_json(each) for each in configs):
        with trace.fake_world(config, GPU) as world, (seen := Collectives()).counting():
            learner = trace.fake_learner(config, world)
            seen.peak, seen.calls, seen.bytes = seen.live, Counter(), Counter()
            trace.run_step(learner, config, passes=2)
            found.append({"calls": dict(seen.calls), "bytes": dict(seen.bytes), "peak": seen.peak})
            learner.backward(Tree([]), None)  # as a rank with nothing to do
    return found


def compile_attention():
    import torch.utils._triton

    torch.utils._triton.has_triton = lambda: True  # before the compiler's modules import it
    import triton
    from functorch.compile import make_boxed_func
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import async_compile, codecache, compile_fx, config
    from torch._inductor.runtime import triton_helpers
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0))
    triton_helpers.set_driver_to_gpu = lambda: None
    CudaInterface.get_device_properties = CudaInterface.Worker.get_device_properties = staticmethod(lambda *_: H100)
    for name, answer in {"current_device": 0, "is_bf16_supported": True, "get_compute_capability": 90}.items():
        setattr(CudaInterface, name, staticmethod(lambda *_, answer=answer, **__: answer))
    config.force_disable_caches, config.use_static_cuda_launcher, config.compile_threads = True, False, 1
    binaries = []

    def build(_, name, source, device_str="cuda"):
        kernel = getattr(codecache.PyCodeCache.load(source), name)
        if "_tem_" in name:  # the attention kernels themselves, which come from templates
            kernel._precompile_worker()
            made = kernel.compile_results[0].kernel
            binaries.append({"name": name, "bytes": len(made.asm["cubin"]), "shared": made.metadata.shared})
        return kernel

    def compile_and_run_plainly(graph, inputs, **options):
        plain = copy.deepcopy(graph)
        compile_fx.compile_fx_inner(graph, inputs, **options)
        return make_boxed_func(plain.forward)

    def backend(graph, inputs):
        return compile_fx.compile_fx(graph, inputs, inner_compile=compile_and_run_plainly)

    async_compile.AsyncCompile.triton, compile_ = build, torch.compile
    torch.compile = lambda function, **options: compile_(function, **{"backend": backend, **options})
    counts = []
    with FakeTensorMode(allow_non_fake_inputs=True), torch.autograd.set_multithreading_enabled(False):
        for tokens in (438, 645, 16000, 1):  # the start-up check's two, a long row, and an idle rank's
            plan = FlexPlan(Tree([TokenPath.of_text(range(tokens + 1))]), None, GPU)
            shapes = [(1, heads, tokens, 128) for heads in (40, 8, 8)]
            inputs = [torch.empty(shape, dtype=torch.bfloat16, device=GPU, requires_grad=True) for shape in shapes]
            plan.attend(*inputs, 128**-0.5, None).float().square().sum().backward()
            counts.append(len(binaries))
    return {"binaries": binaries, "counts": counts}


if __name__ == "__main__":
    pretend()
    print(json.dumps({"steps": steps, "compile": compile_attention}[sys.argv[1]](*sys.argv[2:])))
