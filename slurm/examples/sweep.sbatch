#!/bin/bash
# A sweep in which each element of an array has its own destination.
#SBATCH --array=1-3 --nodes=1 --time=10 --job-name=sweep
#SBATCH --comment='mayfly --buffer runs/$SLURM_JOB_NAME-$SLURM_ARRAY_JOB_ID/$SLURM_ARRAY_TASK_ID'
set -e

output=runs/$SLURM_JOB_NAME-$SLURM_ARRAY_JOB_ID/$SLURM_ARRAY_TASK_ID
mkdir -p "$output"
srun seq "$SLURM_ARRAY_TASK_ID" >"$output/numbers"
