#!/usr/bin/env bash
# Serves on several nodes, with one process on each. The first takes the requests.
#   DSV4JAX_API_KEY=... MODEL=/models/DeepSeek-V4-Pro sbatch launch/slurm.sbatch
#SBATCH --job-name=dsv4jax
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=TERM@60
set -euo pipefail
: "${DSV4JAX_API_KEY:?set it, since the server listens on every address}"
: "${MODEL:?set it to a checkpoint folder that every node can read}"

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
echo "Requests go to http://$first:8000"
# Each task expands its own SLURM_PROCID.
# shellcheck disable=SC2016
srun --kill-on-bad-exit=1 bash -c 'exec python -m dsv4jax.serve --host_index "$SLURM_PROCID" "$@"' dsv4jax \
  --model "$MODEL" --mesh "${MESH:-${SLURM_JOB_NUM_NODES}x8}" \
  --hosts "$SLURM_JOB_NUM_NODES" --coordinator "$first:8476" --host 0.0.0.0 "$@"
