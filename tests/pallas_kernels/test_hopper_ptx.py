"""The PTX with which the Hopper kernels unpack their operands, run on the CPU.

V4's formats have also run on a GPU, so their cases check the interpreter as much as the PTX.
"""

import types

import jax
import numpy as np
import pytest

from pallas_kernels.attention import hopper_gather, hopper_gather_v41, hopper_traversal, hopper_warpgroups
from pallas_kernels.attention.hopper_refs import Inputs, KeyRefs, Shared
from pallas_kernels.gemm import fragments
from tests.pallas_kernels.attention_inputs import ROWS, packed_pool, v41_pool
from tests.pallas_kernels.gemm_support import BF16, FORMATS, random_weight
from tests.support.ptx_cpu import THREADS, Machine, Ref


@pytest.mark.parametrize("format", FORMATS[1:])
def test_a_weight_tile_becomes_the_wgmma_operand(format):
    w, exact = random_weight(format, 128, 128)
    machine, thread = Machine(2**16), np.arange(THREADS)
    for n, k in np.ndindex(2, 2):
        tile = machine.put(np.asarray(w.values)[n, k])
        code = fragments._dequantize_ptx(format)[1:-1].replace(" + ", "+")
        registers = machine.run(code, {"$16": tile.address, "$17": thread})
        got = np.zeros((64, 64))
        for i, (step, half, row) in enumerate(np.ndindex(4, 2, 2)):
            columns = (16 * step + 8 * half + 2 * (thread % 4))[:, None] + np.arange(2)
            got[2 * (thread[:, None] // 4) + row, columns] = np.uint32(registers[f"${i}"]).view(BF16).reshape(-1, 2)
        got *= np.float64(w.factor).item() * (256 if format == "nvfp4" else 1)
        expected = exact[64 * n : 64 * n + 64, 64 * k : 64 * k + 64]
        np.testing.assert_allclose(got, expected, rtol=5e-3 if format == "fp8" else 1e-7)  # its scales are not bf16


def use_machine(monkeypatch, machine):
    """Sends `hopper_ptx.run` to `machine`. Arrays are [registers, threads]."""

    def run(code, out=None, **args):
        operands = {"t": np.arange(THREADS)}
        for name, arg in args.items():
            arg = arg[0] if isinstance(arg, list) else arg
            if isinstance(arg, Ref) or not np.ndim(arg):
                operands[f"${name}"] = arg.address if isinstance(arg, Ref) else int(arg)
            else:
                operands |= {f"${name}.{i}": register for i, register in enumerate(arg)}
        registers = machine.run("\n".join(code), operands)
        return out and np.stack([registers[f"$out.{i}"] for i in range(out.shape[0] // THREADS)])

    for module in (hopper_gather, hopper_gather_v41):
        monkeypatch.setattr(module, "run", run)
    monkeypatch.setattr(hopper_warpgroups.ptx, "start_load", lambda ref: ref.array[0])
    monkeypatch.setattr(hopper_warpgroups.ptx, "finish_load", lambda word: word)
    monkeypatch.setattr(hopper_traversal, "worker_index", lambda: np.int32(0))


def unswizzled(tile):
    """Returns a stage as [keys, channels]. See `hopper_ptx` for its layout."""
    panel, key, channel = np.indices((4, 64, 128))
    chunk = channel % 64 // 8 ^ key % 8
    stored = tile.reshape(4, 8, 2, 8, 8, 8)[panel, key // 8, channel // 64, key % 8, chunk, channel % 8]
    return stored.swapaxes(0, 1).reshape(64, 512)


@pytest.mark.parametrize("v41", [False, True], ids=["v4", "v41"])
@pytest.mark.parametrize("exponents", [(20, 134), (20, 135), pytest.param((20, 200), marks=pytest.mark.extra)], ids=str)
def test_the_producer_fills_each_stage_with_its_keys(v41, exponents, monkeypatch):
    """It runs the kernel's own loop, over tokens that go from either pool to either, with partial tiles and gaps.

    134 is the largest exponent of a scale that the conversion's quick path takes.
    """
    rng, machine = np.random.default_rng(0), Machine(2**22)
    use_machine(monkeypatch, machine)
    counts = np.int32([100, 0, 3])
    key_refs, tiles = [], []
    for format, sizes in [("mxfp8", [70, 70, 1]), ("nvfp4", counts)]:
        pool, values = v41_pool(rng, 512, exponents, format) if v41 else packed_pool(rng, 512, exponents)
        indices = 2 * rng.integers(ROWS // 2, size=(3, max(sizes)), dtype=np.int32) + 1
        indices[(np.arange(max(sizes)) >= np.array(sizes)[:, None]) | (rng.random(indices.shape) < 0.1)] = -1
        key_refs.append(KeyRefs(machine.put(pool.data), machine.put(pool.scales), [1], machine.put(indices)))
        rows = np.pad(indices, ((0, 0), (0, 128 - max(sizes))), constant_values=-1).reshape(3, 2, 64)
        tiles.append((rows, np.where(rows[..., None] >= 0, values[rows], 0)))
    order = [(0, 0, 0), (0, 0, 1), (1, 0, 0), (1, 0, 1), (0, 1, 0), (0, 1, 1), (0, 2, 0), (0, 2, 1), (1, 2, 0)]

    types_ = Shared.scratch_types()
    buffers = {name: getattr(types_, name) for name in ("tiles", "staging", "rows")}
    shared = types.SimpleNamespace(
        **{name: machine.put(np.full(buffer.shape, -1, buffer.dtype)) for name, buffer in buffers.items()},
        tile_ready=machine.put(np.arange(2)),
        low_free=machine.put(np.arange(2)),
        stage_free=machine.put(np.arange(2)),
    )

    def check_stage(barrier):
        pool, token, tile = order.pop(0)
        rows, values = tiles[pool]
        np.testing.assert_array_equal(shared.rows[barrier.array], rows[token, tile])
        np.testing.assert_array_equal(np.float64(unswizzled(shared.tiles[barrier.array])), values[token, tile])

    monkeypatch.setattr(
        hopper_warpgroups, "plgpu", types.SimpleNamespace(barrier_wait=lambda _: None, barrier_arrive=check_stage)
    )
    inputs = Inputs(None, *key_refs, counts=machine.put(counts), sinks=None, rotation=None, shares=None)
    with jax.disable_jit():
        share = hopper_traversal.Share.load(None, inputs.counts, tokens=3, window=70, key_block=64, workers=1, whole=0)
        hopper_warpgroups.gather_tiles(inputs, shared, share, window_format="mxfp8" if v41 else "fp8_bf16")
    assert not order
