tensorboard:
  _target_: baton.training.loggers.TensorBoard
  run_dir: ${run_dir}
