"""Launches a Triton kernel through Mosaic GPU, so that it can start early as `overlap` describes.

JAX asks CUDA for a dependent launch only for Mosaic's kernels. So the PTX that Triton writes becomes the inline body of
such a kernel, behind the wait. It computes the same bits with the same threads.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import triton
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax_triton import triton_lib
from triton._C.libtriton import ir

from pallas_kernels.backend import Gpu
from pallas_kernels.mosaic_types import READ_ONLY, operand

_ALIGNMENT = 16  # of every buffer, and of the integers that Triton is told are multiples of it
_ENTRY = re.compile(r"^\.visible \.entry .*?^\{$(.*)^\}$", re.MULTILINE | re.DOTALL)
_PARAMETER_LOAD = re.compile(r"ld\.param\.(\w+)\s+(\S+), \[\w+_param_(\d+)\]")
_REMARKS = re.compile(r"//.*$|^\s*\.loc\s.*$", re.MULTILINE)

type _Items = tuple[tuple[str, Any], ...]  # a dict that can be hashed


def call(
    kernel: Any,
    *args: Any,
    out_type: Sequence[jax.ShapeDtypeStruct | jax.Array],
    gpu: Gpu,
    options: Mapping[str, Any],
    constants: Mapping[str, Any],
) -> Sequence[jax.Array]:
    """Does what `jax_triton.triton_call` does. `args` are arrays, integers, and refs that the kernel writes to."""
    parameters = [*args, *out_type]
    compiled = _compile(
        kernel,
        tuple(map(_describe, parameters)),
        gpu=gpu,
        options=(*options["backend_options"].items(), *((name, options[name]) for name in ("num_warps", "num_stages"))),
        constants=tuple(constants.items()),
    )
    integers = [parameter if isinstance(parameter, int) else None for parameter in parameters]
    text = inline_body(compiled.binary, integers, threads=32 * options["num_warps"])
    arrays = [arg for arg in args if not isinstance(arg, int)]
    is_written = [isinstance(jax.typeof(array), jax.ref.AbstractRef) for array in arrays] + [True] * len(out_type)

    @plgpu.inline_mgpu(arg_types=[plgpu.RefType() if written else READ_ONLY for written in (True, *is_written)])
    def run(_: mgpu.LaunchContext, *refs: Any) -> None:
        mgpu.utils.inline_ptx(text, *map(operand, refs), convergent=True)

    def body(*refs: Any, shared: Any) -> None:
        plgpu.griddepcontrol_wait()
        plgpu.griddepcontrol_launch_dependents()
        run(shared, *refs)

    grid = options["grid"][::-1]  # Pallas's last axis is CUDA's x
    return plgpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct(like.shape, like.dtype) for like in out_type],
        scratch_types={"shared": plgpu.SMEM((max(compiled.shared_mem_bytes, 4),), jnp.uint8)},
        grid=grid,
        grid_names=tuple("zyx"[-len(grid) :]),
        num_threads=triton.cdiv(options["num_warps"], 4),
        thread_name="warpgroup",
        kernel_name=options["name"],
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True, reduction_scratch_bytes=0
        ),
    )(*arrays)


def inline_body(ptx: str, integers: Sequence[int | None], threads: int) -> str:
    """Turns a module with one entry into inline PTX.

    Args:
        ptx: The module.
        integers: The value of each parameter that is an integer, or None for a pointer. Pointers become the operands
            from $1 on, and $0 is the address of the shared memory.
        threads: The threads that the entry expects. Mosaic launches whole warpgroups, and the others exit.
    """
    sources = [f"pointer{i}" if value is None else str(value) for i, value in enumerate(integers)]
    (body,) = _ENTRY.findall(ptx.partition("\t.file")[0])
    body = _REMARKS.sub("", body).replace("$", "$$")
    body = _PARAMETER_LOAD.sub(lambda load: f"mov.{load[1]} {load[2]}, {sources[int(load[3])]}", body)
    # The operands are copied first, since the body declares registers of the same names as theirs.
    pointers = [source for source, value in zip(sources, integers, strict=True) if value is None]
    copies = " ".join(f".reg .b64 {name}; cvta.to.global.u64 {name}, ${i + 1};" for i, name in enumerate(pointers))
    return f"""{{ .reg .b32 global_smem, thread; .reg .pred is_spare; mov.b32 global_smem, $0; {copies}
        mov.u32 thread, %tid.x; setp.ge.u32 is_spare, thread, {threads}; @is_spare exit; {{ {body} }} }}"""


def _describe(parameter: Any) -> tuple[str, bool]:
    """Returns Triton's name for a parameter's type, and whether it is aligned."""
    if isinstance(parameter, int):
        return triton_lib.get_type_id(parameter), parameter % _ALIGNMENT == 0
    return triton_lib.get_type_id(jax.core.ShapedArray((), parameter.dtype)), True


@functools.cache
def _compile(
    kernel: Any, parameters: tuple[tuple[str, bool], ...], *, gpu: Gpu, options: _Items, constants: _Items
) -> triton_lib.CompilationResult:
    """Compiles a kernel as far as its PTX. `triton.compile` would go on to assemble it, and write to the disk."""
    signature = dict.fromkeys(kernel.arg_names, "constexpr")
    attributes = {}
    declared = [parameter for parameter in kernel.params if not parameter.is_constexpr]
    for parameter, (type_name, is_aligned) in zip(declared, parameters, strict=True):
        signature[parameter.name] = type_name
        if is_aligned:
            attributes[(parameter.num,)] = [["tt.divisibility", _ALIGNMENT]]
    defaults = {parameter.name: parameter.default for parameter in kernel.params if parameter.has_default}
    source = triton.compiler.ASTSource(kernel, signature, defaults | dict(constants), attributes)

    target = triton_lib.make_cuda_target(gpu.compute_capability, num_ctas=1)
    backend = triton.compiler.make_backend(target)
    parsed = backend.parse_options(dict(options))
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    generators = backend.get_codegen_implementation(parsed)
    module = source.make_ir(target, parsed, generators, backend.get_module_map(), context)
    return triton_lib.compile_ttir_inplace(module, backend, parsed, target)
