"""Processes and the scheduler: signals, ranks, SLURM and the code snapshot."""
