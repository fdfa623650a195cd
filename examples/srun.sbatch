#!/bin/bash
# One task a device, with no submitit. Arguments are Baton's overrides:
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 examples/srun.sbatch experiment=hf_wikitext
#SBATCH --job-name=baton
#SBATCH --time=01:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# --export=ALL passes on this script's variables, and --gpu-bind=none lets the GPUs see each other.
# Baton requeues the job after a warning or a preemption; `retry` does so after a failure.
trap : TERM  # a requeue sends it, and `retry` may have more to do
srun --kill-on-bad-exit=1 --export=ALL --gpu-bind=none \
    baton requeue.warning_seconds=120 "$@" || baton retry $?
