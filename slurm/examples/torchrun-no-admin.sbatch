#!/bin/bash
# Multi-node training on any Slurm cluster. It needs only `mayfly` at one path on every node.
# Submit it from a folder that holds train_ddp.py and ./images.
#SBATCH --nodes=3 --ntasks-per-node=1 --time=30
#SBATCH --signal=B:USR1@300

# With `exec`, Slurm's warning and its SIGTERM reach mayfly, which then stages out.
mount=/tmp/bb-$SLURM_JOB_ID
exec mayfly run --mount "$mount" --stage-in images data --stage-out ckpt results -- \
    srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node 1 \
    --rdzv-backend c10d --rdzv-endpoint "$(hostname):$((20000 + SLURM_JOB_ID % 5000))" \
    train_ddp.py "$mount"
