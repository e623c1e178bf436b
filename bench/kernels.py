"""Times the attention and GEMM kernels beside their peers, and updates `bench/results/kernels.json`.

python -m bench.kernels --cases 'attention/|mxfp4/C=80'
"""

import re
from collections.abc import Sequence
from pathlib import Path

import jax
from absl import app, flags

from bench import attention_cases, gemm_cases, timing

_CASES = flags.DEFINE_string("cases", "", "Runs the cases in whose names this pattern is found; the others' rows stay.")
_RESULTS = flags.DEFINE_string("results", str(timing.RESULTS), "The folder of kernels.json.")


def main(_: Sequence[str]) -> None:
    if jax.default_backend() != "gpu":
        raise app.UsageError(f"the kernels need an NVIDIA GPU, and JAX's backend is {jax.default_backend()}")
    selected = re.compile(_CASES.value).search
    suites = [suite for suite in (attention_cases, gemm_cases) if any(selected(case.name) for case in suite.CASES)]
    if not suites:
        raise app.UsageError(f"no case matches {_CASES.value!r}")
    for suite in suites:
        rows = suite.rows(selected)
        timing.write_results("kernels", rows, folder=Path(_RESULTS.value), merge=True)
        for row in rows:
            peer = f"  {row['peer']} {row['peer_us']:.1f} us" if row.get("peer") else ""
            print(f"{row['case']:36s} {row['us']:8.1f} us  floor {row['floor_us']:8.1f} us{peer}")


if __name__ == "__main__":
    app.run(main)
