"""Lowers Pallas kernels for CUDA on any machine, and reads what they would launch."""

import collections
import re
from typing import NamedTuple
from unittest import mock

import jax
from jax._src.pallas.mosaic_gpu import lowering


class LoweredKernel(NamedTuple):
    name: str
    blocks: int
    cluster: int
    threads: int
    shared_memory: int
    wgmmas: dict  # how many instructions of each N it has; M is 64 and K is 16
    text: str


def _read(text):
    (launch,) = re.findall(r"gpu\.launch .*", text)

    def size(name):
        match = re.search(rf"{name}\(.*?\) in \(\S+ = %c(\d+)\S* \S+ = %c(\d+)\S* \S+ = %c(\d+)", launch)
        return 1 if match is None else int(match[1]) * int(match[2]) * int(match[3])

    widths = re.findall(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.bf16\.bf16", text)
    return LoweredKernel(
        name=re.search(r"^module @(\w+)", text, re.MULTILINE)[1],
        blocks=size("blocks"),
        cluster=size("clusters"),
        threads=size("threads"),
        shared_memory=int(re.search(r"dynamic_shared_memory_size %c(\d+)", launch)[1]),
        wgmmas=collections.Counter(map(int, widths)),
        text=text,
    )


def lower_kernels(fn, *args):
    """Returns each Mosaic GPU kernel that `fn(*args)` launches. `args` may be shapes."""
    stock, kernels = lowering.lower_jaxpr_to_module, []

    def record(*args, **kwargs):
        result = stock(*args, **kwargs)
        assert result.module.operation.verify()
        kernels.append(_read(result.module.operation.get_asm(enable_debug_info=False)))
        return result

    with mock.patch.object(lowering, "lower_jaxpr_to_module", record):
        jax.jit(fn).trace(*args).lower(lowering_platforms=("cuda",))
    return kernels
