#!/bin/bash
# A program in a container reads a dataset and writes into a buffer, both at their own paths.
# Mayfly's variables tell Apptainer what to bind. Usage: sbatch apptainer.sbatch IMAGE
#SBATCH --nodes=2 --time=10
#SBATCH --comment="mayfly --dataset data --buffer results"
set -e

mkdir -p results
# shellcheck disable=SC2016
srun apptainer exec "$1" sh -c 'cat "$0"/data/* | wc -c >"$0/results/$SLURM_NODEID"' "$PWD"
