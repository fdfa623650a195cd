"""Inside a job: asking SLURM, the requeue policy, the time limit and bad nodes."""
