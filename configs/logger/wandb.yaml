# Needs the `wandb` extra. To keep TensorBoard as well: logger=[tensorboard,wandb]
wandb:
  _target_: baton.training.loggers.Wandb
  run_dir: ${run_dir}
  project: baton
  offline: false
