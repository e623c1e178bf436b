#!/usr/bin/env bash
# Checks one node of 8 GPUs, and serves on it. Further arguments go to the server.
#   DSV4JAX_API_KEY=... launch/node.sh --max_context 131072
set -euo pipefail
: "${DSV4JAX_API_KEY:?set it, since the server listens on every address}"

deployment=(--model "${MODEL:-deepseek-ai/DeepSeek-V4-Flash}" --mesh "${MESH:-8}")
python -m dsv4jax.check "${deployment[@]}" --only kernels --only exchange
exec python -m dsv4jax.serve "${deployment[@]}" --host 0.0.0.0 "$@"
