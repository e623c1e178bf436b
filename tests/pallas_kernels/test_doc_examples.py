"""The examples in the kernels' pages run, and give what the pages say."""

import re
from pathlib import Path

import jax
import numpy as np

DOCS = Path(__file__).parents[2] / "docs/concepts"


def run_example(page, *names):
    (code,) = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)

    @jax.jit  # one compilation, where each line would have its own
    def example():
        variables = {}
        exec(code, variables)
        return [variables[name] for name in names]

    return example()


def test_attention():
    out, pool = run_example("attention-kernel.md", "out", "window_pool")
    first_row = jax.jit(lambda pool: pool.read(0, np.zeros(64, np.int32), out.dtype))(pool)
    out = np.asarray(out)
    assert out.shape == (3, 64, 512)
    np.testing.assert_allclose(out[0].astype(float), np.asarray(first_row, float), rtol=2**-7, atol=1e-2)
    assert out[0].any() and out[1].any() and not out[2].any()


def test_gemm():
    y, h, out = (np.asarray(x, float) for x in run_example("gemm-kernel.md", "y", "h", "out"))
    silu_of_one = 1 / (1 + np.exp(-1))
    np.testing.assert_array_equal(y, np.ones((3, 256)))
    np.testing.assert_allclose(h, np.full((3, 128), silu_of_one), rtol=2**-8)
    np.testing.assert_allclose(out, np.outer([1, 0.5, 0], np.full(128, silu_of_one)), rtol=2**-8)
