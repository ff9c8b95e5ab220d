#!/usr/bin/env bash
# Distils on several nodes:  sbatch recipes/multinode.slurm [key=value ...]
# Submit it from a folder that all nodes share, with tt_ext's environment active.
#SBATCH --job-name=distil
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
# The recipe saves a checkpoint on SIGTERM; this sends one five minutes before the time limit.
#SBATCH --signal=TERM@300
set -euo pipefail

# torchrun passes a signal on to its ranks and kills them this many seconds later. Its default is 30.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT="${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-290}"

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")

# With resume_from_checkpoint, the same command starts a run and continues it, so torchrun can restart the ranks
# after a crash or a hang. When one node's torchrun ends, srun leaves the others time to save, and then ends them.
srun --kill-on-bad-exit=0 --wait="$TORCH_ELASTIC_SHUTDOWN_TIMEOUT" tune run \
  --nnodes "$SLURM_JOB_NUM_NODES" --nproc_per_node "${SLURM_GPUS_ON_NODE:-8}" \
  --rdzv_backend c10d --rdzv_id "$SLURM_JOB_ID" --rdzv_endpoint "${nodes[0]}:${RDZV_PORT:-29500}" \
  --max_restarts "${MAX_RESTARTS:-3}" \
  --signals_to_handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2,SIGXCPU \
  tt_ext/kd_distributed --config "${CONFIG:-h100_multinode_8B_to_3B_full}" resume_from_checkpoint=True "$@"
