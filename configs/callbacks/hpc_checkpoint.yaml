# Saves the run, as the `checkpoint` keys say. A choice of callbacks that lacks it gets it too.
hpc_checkpoint:
  _target_: baton.api.HpcCheckpoint
