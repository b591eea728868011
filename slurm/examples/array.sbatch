#!/bin/bash
# A job array in which each element has an empty file system of its own, and stages out by hand.
#SBATCH --array=1-3 --nodes=2 --time=10 --constraint=mayfly
set -e

cd "$MAYFLY_MOUNT"
mkdir work
seq "$SLURM_ARRAY_TASK_ID" > work/numbers
mayfly stage-out work "$SLURM_SUBMIT_DIR/results/$SLURM_ARRAY_TASK_ID"
