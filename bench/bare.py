"""For `bench.served`: starts as the server does, and then times its step with no scheduler and no HTTP.

Reads a JSON list of [requests, context], and prints the seconds of each.
"""

import json
import sys

from absl import app, logging

from dsv4jax import serve
from dsv4jax.diagnose.workload import Workload, fill_cache
from dsv4jax.server.metrics import Metrics


def main(_: list[str]) -> None:
    _service, engine = serve._load(Metrics())
    logging.info("Ready")
    engine.close()
    fill_cache(engine._runner)
    print(json.dumps([Workload(engine._runner, *case).seconds() for case in json.load(sys.stdin)]))


if __name__ == "__main__":
    app.run(main)
