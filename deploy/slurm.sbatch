#!/usr/bin/env bash
# One server on two nodes of eight GPUs. This has never been run under Slurm. See docs/deployment.md.
#SBATCH --job-name=tinsmith
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@120
set -euo pipefail

# Slurm runs this script on the first node, and srun passes the secret on.
coordinator="$SLURMD_NODENAME:7777"
TINSMITH_CLUSTER_SECRET=$(openssl rand -hex 32)
export TINSMITH_CLUSTER_SECRET

# One task for each GPU. Task 0 exits at once, since the server runs rank 0; --wait=0 lets the others go on.
srun --wait=0 --distribution=block --gpu-bind=none tinsmith worker --coordinator-address "$coordinator" &

# With exec, the signal before the time limit reaches the server, which finishes what it has accepted.
exec tinsmith serve --base-model "${BASE_MODEL:-Qwen/Qwen3-8B}" \
    --host 0.0.0.0 --api-keys keys.json --state-dir tinsmith-state \
    --backend-config "{\"fully_sharded_data_parallel_size\": $SLURM_NTASKS, \"coordinator_address\": \"$coordinator\"}"
