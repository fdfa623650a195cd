#!/bin/bash
# Any script that uses baton.api.Trainer, on short jobs. From the repository's root:
#   sbatch examples/classifier.sbatch logs/classifier
#SBATCH --job-name=classifier
#SBATCH --time=01:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# The Trainer requeues the job after a warning or a preemption; `retry` does so after a failure.
trap : TERM  # a requeue sends it, and `retry` may have more to do
srun --kill-on-bad-exit=1 python examples/classifier.py "$1" || baton retry $? "$1"
