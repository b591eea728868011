#!/bin/bash
# Several steps that hand files to each other, with no admin. Only the last file leaves the nodes.
#SBATCH --nodes=3 --ntasks-per-node=1 --time=10
set -e

mayfly up --stage-out hosts hosts.txt
eval "$(mayfly env)"

srun sh <<'END'
hostname > "$MAYFLY_MOUNT/part-$SLURM_PROCID"
END
srun --nodes=1 --ntasks=1 sh <<'END'
cat "$MAYFLY_MOUNT"/part-* > "$MAYFLY_MOUNT/hosts"
END

mayfly down
