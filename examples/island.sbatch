#!/bin/bash
# One site of a job, on a Slurm cluster. Paste this site's line from `gradwire host`, and submit
#
#   sbatch examples/island.sbatch examples/island.py --fsdp
#
# sbatch passes the pasted variables on, so the token is in no file. The nodes need only dial out.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --requeue
set -euo pipefail

gradwire doctor
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
# If a rank dies, torchrun starts this site's ranks anew, and they rejoin the other sites.
# Without this variable, they would find the dead ranks' addresses in torchrun's store.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "$SLURM_GPUS_PER_NODE" \
  --rdzv-backend c10d --rdzv-endpoint "$first_node:${RENDEZVOUS_PORT:-29500}" \
  --rdzv-id "$SLURM_JOB_ID" --max-restarts 10 "$@"
