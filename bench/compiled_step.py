"""Checks a step that has been compiled for GPUs: its exchange, and its scratch memory. `bench.compile_node` uses it."""

import re

import jax

from dsv4jax.engine.contract import Limits
from dsv4jax.engine.runner.sizing import temporary_bytes
from dsv4jax.model.context import ModelContext

# An asynchronous collective has a start and an end, and only its start matches this.
_COLLECTIVE = re.compile(r" (all-to-all|all-gather|reduce-scatter)(-start)?\(")
# On a tensor axis, a shared expert that is not split may run beside the all-reduce instead.
_START = re.compile(r" (all-to-all|all-gather|reduce-scatter|all-reduce)-start\(")
_END = re.compile(r" (all-to-all|all-gather|reduce-scatter|all-reduce)-done\(")
# Where XLA makes an asynchronous collective synchronous again, it leaves the former body behind, with no caller.
_ASYNC_BODY = re.compile(r"^%async_computation\b.*?^}", re.MULTILINE | re.DOTALL)
_SHARED_GEMM = re.compile(r' custom-call\(.*/shared_expert/[^"]*gemm')  # FP8 activations add a kernel that rounds
_COPY = re.compile(r"= \w+\[\d+,[\d,]+\]\S* copy\(")  # of an array of two or more dimensions


def check_scratch(compiled: jax.stages.Compiled, setup: ModelContext, limits: Limits) -> str:
    """Returns a summary of any program's temporaries. Raises if they outgrow the reservation."""
    memory = compiled.memory_analysis()
    assert memory is not None
    used = memory.temp_size_in_bytes
    reserved = temporary_bytes(setup, slots=limits.slots, chunk=limits.chunk_size, context=limits.max_context)
    scratch = f"{used / 1e9:.2f} GB of temporaries, of {reserved / 1e9:.2f} reserved"
    if used > reserved:
        raise RuntimeError(f"the step has {scratch}: correct dsv4jax/engine/runner/sizing.py")
    return scratch


def check_fusions_wait(text: str) -> None:
    """Raises if a fusion in this program could load an operand before the kernel that writes it has ended."""
    entries = (part for part in text.split("\n\n") if not part.lstrip().startswith("%fused_"))
    for line in (line for entry in entries for line in entry.splitlines()):
        if " fusion(%" in line and "xla.no_invariant_operands" not in line:
            raise RuntimeError(f"a fusion takes its operands for constants: {line.strip()[:200]}")


def check(compiled: jax.stages.Compiled, setup: ModelContext, limits: Limits) -> str:
    """Returns a summary of the program. Raises if it has a stray collective or copy, or outgrows the reservation."""
    scratch = check_scratch(compiled, setup, limits)
    if setup.topology.dp_size == 1:
        return scratch

    text = _ASYNC_BODY.sub("", compiled.as_text() or "")
    lines = text.splitlines()  # each computation is in the order of its schedule
    exchange = [line for line in lines if "/routed_experts/" in line or "/shared_expert/" in line]
    shared_gemms, overlapped = _count_shared_gemms(exchange)
    layers = shared_gemms // 2  # those that a loop repeats count once
    collectives = sum(bool(_COLLECTIVE.search(line)) for line in exchange)
    if not layers or collectives != layers * setup.dispatcher.collectives:
        raise RuntimeError(f"the step has {collectives} collectives in the exchanges of {layers} layers")
    if copies := [line.strip() for line in exchange if _COPY.search(line)]:
        raise RuntimeError(f"the exchange copies a buffer: {copies[0]}")
    if not collectives:  # the exchange is kernels, beside which the shared expert is a branch of the CUDA graph
        return f"no collective in the exchange; {scratch}"
    if not overlapped:
        raise RuntimeError("the shared expert never runs beside a collective")
    overlap = f"{overlapped} of the shared expert's {shared_gemms} GEMMs beside one"
    return f"{collectives // layers} collectives a layer, {overlap}; {scratch}"


def _count_shared_gemms(lines: list[str]) -> tuple[int, int]:
    """Returns how many GEMMs of the shared expert there are, and how many lie between a collective's start and end."""
    total = 0
    overlapped = 0
    in_flight = 0
    for line in lines:
        if _START.search(line):
            in_flight += 1
        elif _END.search(line):
            in_flight -= 1
        elif _SHARED_GEMM.search(line):
            total += 1
            overlapped += in_flight > 0
    return total, overlapped
