import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import dsv4jax
from dsv4jax.config import FLASH, PRO
from dsv4jax.model.model import repeating_runs
from dsv4jax.model.rope import frequencies, rotation_at
from dsv4jax.parallel.mesh import BY_REQUEST, make_mesh
from dsv4jax.parallel.topology import Topology
from pallas_kernels import gemm, quantizers
from pallas_kernels.mhc import Residual, hyper_connect
from pallas_kernels.router import route


def test_rotary_frequencies_by_layer_kind():
    yarn = frequencies(FLASH, compressed=True)
    expected = [0.687656, 3.635539e-3, 2.265625e-3, 2.969778e-4, 5.372313e-6, 5.680529e-7]
    np.testing.assert_allclose(yarn[[1, 15, 16, 20, 25, 31]], expected, rtol=1e-6)
    np.testing.assert_allclose(frequencies(FLASH, compressed=False), 10000 ** (-np.arange(32) / 32), rtol=1e-6)


@pytest.mark.parametrize("compressed", [False, True])
def test_rotations_stay_accurate_to_the_last_position(compressed):
    positions = np.int32([0, 2049, 65537, 1048575])
    angles = (positions.astype(np.float32)[:, None] * frequencies(FLASH, compressed=compressed)).astype(np.float64)
    got = rotation_at(FLASH, jnp.asarray(positions), compressed=compressed)
    np.testing.assert_allclose(got, np.stack([np.cos(angles), np.sin(angles)], 1), atol=1e-6)


def test_fp4_ties_go_to_the_even_code():
    x = np.zeros(32, np.float32)
    x[:9] = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -5, 6]
    np.testing.assert_array_equal(quantizers.decode_fp4(*quantizers.encode_fp4(x))[:9], [0, 1, 1, 2, 2, 4, 4, -4, 6])


@pytest.mark.parametrize(("largest", "exponent"), [(448, 127), (449, 128), (448 / 1024, 117), (0, 105), (3e38, 247)])
def test_fp8_scales_round_up_to_a_power_of_two(largest, exponent):
    assert quantizers.encode_fp8(np.full(64, largest, np.float32))[1] == exponent


def test_runs_cover_any_pattern_of_layers():
    assert list(repeating_runs(FLASH.ratios)) == [(0, (0,), 2), (2, (4, 128), 20), (42, (4,), 1)]
    assert sum(len(pattern) for _, pattern, _ in repeating_runs(PRO.ratios)) <= 4
    rng = np.random.default_rng(0)
    for _ in range(200):
        ratios, rebuilt = tuple(rng.choice([0, 4, 128], rng.integers(1, 14)).tolist()), ()
        for first, pattern, repeats in repeating_runs(ratios):
            assert first == len(rebuilt)
            rebuilt += pattern * repeats
        assert rebuilt == ratios


@pytest.mark.parametrize("experts", ["spread", "all on one device"])
def test_the_exchange_drops_no_token(experts):
    rng, mesh = np.random.default_rng(0), make_mesh(8, FLASH)
    chosen = rng.integers(-1, 16, (40, 2)) if experts == "spread" else np.tile([6, 7], (40, 1))
    x, weights = rng.standard_normal((40, 4), np.float32), rng.random((40, 2), np.float32)

    def scale_by_expert_id(x, choices):
        local, weights = choices[:, 0], choices[:, 1]
        ids = local + 2 * jax.lax.axis_index("expert")
        return x * jnp.where(local >= 0, (ids + 1) * weights, 0).sum(1, keepdims=True)

    def on_device(*arrays):
        return Topology(8, 2)(*arrays, scale_by_expert_id)

    got = jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=BY_REQUEST, out_specs=BY_REQUEST))(x, chosen, weights)
    np.testing.assert_allclose(got, x * ((chosen + 1) * weights).sum(1, keepdims=True), rtol=1e-5)


def test_bad_tokens_are_refused(golden):
    model = dsv4jax.load(golden("tiny-fp8").folder)
    for tokens, message in (
        ([[1, 256]], "256 is outside"),
        ([[-1]], "-1 is outside"),
        ([1], "shape"),
        ([[0.5]], "integ"),
    ):
        with pytest.raises(ValueError, match=message):
            model(tokens)
    assert model(np.zeros((2, 0), int)).logits.shape == (2, 0, 256)


@dataclasses.dataclass
class Slices:
    """Pieces of the real V4-Flash-0731 weights, with results computed elsewhere."""

    folder: object

    def __call__(self, name, *shape):
        (file,) = self.folder.glob(f"{name}.*.bin")
        dtype = {"f32": np.float32, "bf16": ml_dtypes.bfloat16, "u32": np.uint32}.get(file.suffixes[-2][1:], np.uint8)
        return np.fromfile(file, dtype).reshape(shape or -1)


def test_mhc_on_real_weights(release_data):
    read, keep = Slices(release_data / "real-slices/mhc"), np.eye(5, 4, -1, np.float32)[None]
    weights = read("hc_attn_fn", 1, 24, -1), read("hc_attn_base", 1, 24), read("hc_attn_scale", 1, 3)
    weights = (*map(jnp.asarray, weights), jnp.ones((1, 4096)), 0)
    branch = read("branch", 1, 4096)
    first = hyper_connect(Residual(read("residual", 1, 4, 4096), branch, jnp.asarray(keep)), *weights, backend="xla")
    second = hyper_connect(first._replace(branch=branch), *weights, backend="xla")
    np.testing.assert_allclose(first.mixing.ravel(), read("expected-diagnostics")[28:], rtol=1e-4, atol=1e-9)
    assert (np.asarray(second.streams).ravel() == read("expected-post")).mean() > 0.999


def test_router_on_real_weights(release_data):
    read = Slices(release_data / "real-slices/router")
    gate = gemm.pack("dense", read("layer3-gate-weight", 1, 256, 4096))
    logits = gemm.matmul(jnp.asarray(read("input", 1, 4096)), gate, 0, out_dtype=jnp.float32, backend="xla")
    no_table, bias = jnp.zeros((0, 1, 6), jnp.int32), jnp.asarray(read("layer3-gate-bias", 1, 256))
    experts, weights = route(logits, jnp.zeros(1, jnp.int32), no_table, bias, 0, scale=1.5, backend="xla")
    np.testing.assert_array_equal(experts[0], read("learned-ids"))
    np.testing.assert_allclose(weights[0], read("learned-weights"), rtol=1e-5)
