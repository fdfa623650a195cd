#!/bin/bash
# One torchrun a node, which starts DEVICES ranks (default: one a GPU, so set it on CPU nodes).
# Arguments are Baton's overrides:
#   sbatch --nodes=2 --gpus-per-node=4 --cpus-per-task=16 examples/torchrun.sbatch experiment=hf_wikitext
#SBATCH --job-name=baton
#SBATCH --ntasks-per-node=1
#SBATCH --time=01:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# If another job has this port, the attempt fails, and the next one takes another.
port=$((15000 + (SLURM_JOB_ID + 3001 * ${SLURM_RESTART_COUNT:-0}) % 15000))
# Left to itself, torchrun dies of USR1, and kills ranks that take over 30 s to save.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=120
trap : TERM  # a requeue sends it, and `retry` may have more to do
srun --kill-on-bad-exit=1 --export=ALL --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --nproc_per_node="${DEVICES:-gpu}" \
    --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="$first_node:$port" \
    --signals-to-handle=SIGTERM,SIGINT,SIGHUP,SIGUSR1,SIGUSR2 \
    --module baton requeue.warning_seconds=120 "$@" || baton retry $?
