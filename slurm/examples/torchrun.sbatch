#!/bin/bash
# Multi-node training where the admin has installed Mayfly's hooks. The comment is all it takes.
# Submit it from a folder that holds train_ddp.py and ./images.
#SBATCH --nodes=3 --ntasks-per-node=1 --time=30
#SBATCH --comment="mayfly --stage-in images data --stage-out ckpt results"

srun torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node 1 \
    --rdzv-backend c10d --rdzv-endpoint "$(hostname):$((20000 + SLURM_JOB_ID % 5000))" \
    train_ddp.py "$MAYFLY_MOUNT"
