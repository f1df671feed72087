#!/usr/bin/env bash
# Usage: sbatch docker/train.sbatch RECIPE [KEY=VALUE]... [--out RUN]
# One task per GPU. Options given to sbatch override these.
#SBATCH --job-name=flowzoo
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
# With no "B:", the signal goes to the tasks and not to this script.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# A requeued job keeps its id, so it resumes in this directory. An --out among the arguments replaces it.
run=runs/slurm-$SLURM_JOB_ID
status=0
# A rank that has exited must not end one that is still saving, nor may a crashed one leave the others waiting forever.
srun --kill-on-bad-exit=0 --wait=600 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    flowzoo train --out "$run" "$@" || status=$?

# SIGTERM's status is left out: it comes from scancel, or from a preemption, which SLURM requeues itself.
if ((status == 128 + $(kill -l USR1))); then
    echo "The time limit is near. Requeueing job $SLURM_JOB_ID." >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
