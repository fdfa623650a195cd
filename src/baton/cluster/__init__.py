"""Running under a scheduler: `slurm/` inside a job, and `submit/` before it."""
