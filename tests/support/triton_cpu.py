"""Triton kernels without a GPU: `interpreted()` runs their launches on the CPU, `compile_launches` compiles them."""

import contextlib
import dataclasses
import functools
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import ml_dtypes
import numpy as np
import pytest

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402
from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.runtime import interpreter  # noqa: E402

from pallas_kernels import triton_launch  # noqa: E402
from pallas_kernels.triton_launch import InPlace  # noqa: E402

TYPE_NAMES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float8_e4m3fn": "fp8e4nv", "bool": "i1"}
# One thread, because the interpreter patches triton.language; started here, because XLA's threads flush subnormals.
WORKER = ThreadPoolExecutor(1)
WORKER.submit(int).result()
# Part of the key of JAX's caches. Without it, a jitted wrapper that was traced before would hide its launch.
LAUNCHER = jax.make_user_context()
# The interpreter would compute a test for overflow at every integer operation, and then assert it only in debug mode.
interpreter.interpreter_builder.options = dataclasses.replace(
    interpreter.interpreter_builder.options, sanitize_overflow=False
)


def type_name(dtype):
    dtype = np.dtype(dtype)
    return TYPE_NAMES.get(dtype.name) or f"{dtype.kind}{8 * dtype.itemsize}"


def is_array(arg):
    return hasattr(arg, "shape")


@contextlib.contextmanager
def true_narrow_floats():
    """The stock interpreter does arithmetic on the raw bits of bf16 and FP8, and truncates when it casts to them."""
    stock, builder, handle = interpreter._get_np_dtype, interpreter.InterpreterBuilder, interpreter.TensorHandle
    narrow = {"bf16": np.dtype(ml_dtypes.bfloat16), "fp8e4nv": np.dtype(ml_dtypes.float8_e4m3fn)}

    def numpy_type(ty):
        name = getattr(getattr(ty, "scalar", ty), "name", None)
        return narrow[name] if name in narrow else stock(ty)

    def cast(_, x, ty, *rounding):
        return handle(x.data.astype(numpy_type(ty)), ty.scalar)

    def dot(_, a, b, acc, precision, *rest):
        x, y = (v.data.astype(acc.data.dtype) for v in (a, b))
        if "TF32" in str(precision) and "x3" not in str(precision) and a.data.dtype == np.float32:
            x, y = ((v.view(np.uint32) & 0xFFFFE000).view(np.float32) for v in (x, y))
        return handle(x @ y + acc.data, acc.dtype.scalar)

    def bf16(_, value):
        return handle(np.array([value], narrow["bf16"]), tl.bfloat16)

    def splat(_, ty, x):  # a comparison keeps its operands' type tag, so the stock one would widen a mask
        return handle(np.full(ty.shape, x.data.reshape(-1)[0], x.data.dtype), x.dtype.scalar)

    patches = {"cast_impl": cast, "create_fp_to_fp": cast, "create_dot": dot, "get_bf16": bf16, "create_splat": splat}
    types = {"_get_np_dtype": numpy_type, "_mxfp_value_handle_to_float32": lambda x: x.data.astype(np.float32)}
    with mock.patch.multiple(interpreter, create=True, **types):  # noqa: SIM117
        with mock.patch.multiple(builder, create=True, **patches):
            yield


def look_up(low, high, selectors):
    table = low.to(tl.uint64) | high.to(tl.uint64) << 32
    result = low * 0
    for i in range(4):
        result |= ((table >> 8 * (selectors >> 4 * i & 7)) & 255).to(tl.uint32) << 8 * i
    return result


def multiply_pairs(a, b):
    x, y = (np.ascontiguousarray(words.handle.data).view(ml_dtypes.bfloat16) for words in (a, b))
    return tl.tensor(interpreter.TensorHandle((x * y).view(np.uint32), tl.uint32), a.type)


# The interpreter has no inline assembly. These stand in for the functions that are one instruction of it.
ASSEMBLY = {
    "_look_up": look_up,
    "_multiply_pairs": multiply_pairs,
    "_as_operand": lambda bits, dtype: bits.to(dtype, bitcast=True),
}


@functools.cache
def rewritten(fn):
    return ASSEMBLY.get(fn.__name__) or interpreter.InterpretedFunction(fn).rewrite()


def run_grid(kernel, args, grid, constants):
    def pointer(x):
        ty = tl.str_to_ty("*" + type_name(x.dtype), None)
        return tl.tensor(interpreter.TensorHandle(np.array([x.ctypes.data], np.uint64), ty), ty)

    def call(self, *args, **kwargs):
        return rewritten(self.fn)(*args, **kwargs)

    grid = (*grid, 1, 1)[:3]
    with true_narrow_floats(), np.errstate(all="ignore"), mock.patch.object(triton.JITFunction, "__call__", call):
        scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        try:
            values = [pointer(a) if is_array(a) else interpreter._implicit_cvt(a) for a in args]
            interpreter.interpreter_builder.set_grid_dim(*grid)
            for z, y, x in np.ndindex(grid[::-1]):
                interpreter.interpreter_builder.set_grid_idx(x, y, z)
                kernel(*values, **constants)
        finally:
            scope.restore()


def interpret_call(kernel, args, out, gpu, options, constants):
    written = [i for i, a in enumerate(args) if isinstance(a, InPlace)]
    args = [a.array if isinstance(a, InPlace) else a for a in args]
    places = [i for i, a in enumerate(args) if is_array(a)]
    statics = [None if is_array(a) else a for a in args]
    shapes = tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (*out, *(args[i] for i in written)))

    def callback(*arrays):
        values = list(statics)
        for i, array in zip(places, arrays, strict=True):
            values[i] = np.array(array, order="C")
        outputs = [np.empty(s.shape, s.dtype) for s in shapes[: len(out)]]
        for output in outputs:
            output.reshape(-1).view(np.uint8)[:] = 255  # NaN or -1, so that an unwritten element shows
        WORKER.submit(run_grid, kernel, [*values, *outputs], options["grid"], constants).result()
        return (*outputs, *(values[i] for i in written))

    return jax.pure_callback(callback, shapes, *(args[i] for i in places))


@contextlib.contextmanager
def intercepted(call):
    """Launches traced in this context go to `call`, in place of `triton_launch._call`. Other traces stay cached."""
    with LAUNCHER(call), mock.patch.object(triton_launch, "_call", call):
        yield


def interpreted():
    """Launches traced in this context run in Triton's interpreter."""
    if jax.default_backend() == "gpu":
        return contextlib.nullcontext()
    return intercepted(interpret_call)


def compile_launches(fn, *args, only=None):
    """Compiles each kernel that `fn(*args)` launches, for the GPU that it names, and checks its shared memory.

    `args` may be shapes. `only` lists the kernels to compile, if not all: each takes seconds.
    Returns Triton's compiled kernels: see `.metadata.shared` and `.asm`.
    """
    compiled = []

    def record(kernel, args, out, gpu, options, constants):
        written = [a.array for a in args if isinstance(a, InPlace)]
        results = tuple(jax.numpy.zeros(a.shape, a.dtype) for a in (*out, *written))
        if only is not None and kernel.__name__ not in only:
            return results
        operands = [a.array if isinstance(a, InPlace) else a for a in (*args, *out)]
        names = [p.name for p in kernel.params if not p.is_constexpr]
        signature = {p.name: "constexpr" for p in kernel.params}
        aligned = {}
        for name, a in zip(names, operands, strict=True):
            signature[name] = "*" + type_name(a.dtype) if is_array(a) else "fp32" if isinstance(a, float) else "i32"
            if is_array(a):
                aligned[(list(signature).index(name),)] = [["tt.divisibility", 16]]
        defaults = {p.name: p.default for p in kernel.params if p.is_constexpr and p.has_default}
        result = triton.compile(
            triton.compiler.ASTSource(kernel, signature, defaults | constants, aligned),
            target=GPUTarget("cuda", gpu.compute_capability, 32),
            options={"num_warps": options["num_warps"], "num_stages": options["num_stages"]}
            | options["backend_options"],
        )
        assert result.metadata.shared <= gpu.shared_memory, f"{kernel.__name__} takes {result.metadata.shared} bytes"
        compiled.append(result)
        return results

    with intercepted(record):
        jax.eval_shape(fn, *args)
    return compiled
