#!/bin/bash
# Training that goes on when a node is lost. torchrun restarts on the nodes that are left, and they
# load the last whole checkpoint from their own scratch.
# Submit it from a folder that holds train_elastic.py.
#SBATCH --nodes=3 --ntasks-per-node=1 --time=30 --no-kill
#SBATCH --comment="mayfly --copies 2 --buffer checkpoints"

# Otherwise restarted ranks may find the addresses of their predecessors.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1

srun --no-kill --kill-on-bad-exit=0 --wait=0 torchrun --nproc-per-node 1 \
    --nnodes "$((SLURM_JOB_NUM_NODES - 1)):$SLURM_JOB_NUM_NODES" --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$(hostname):$((20000 + SLURM_JOB_ID % 5000))" \
    --rdzv-conf last_call_timeout=10 \
    train_elastic.py checkpoints

# srun reports the lost node's task as failed, so the job goes by its result.
test -e checkpoints/done
