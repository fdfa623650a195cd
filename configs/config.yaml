defaults:
  - schema
  - _self_
  - model: gpt_40m
  - datamodule: python_stdlib
  - optimizer: adamw
  - scheduler: cosine
  - trainer: default
  - logger: tensorboard
  - callbacks: none
  - experiment: quickstart
  # Baton names the run directory and writes its log.
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

experiment_name: ${hydra:runtime.choices.experiment}

hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: logs/submissions/${now:%Y-%m-%d_%H-%M-%S_%f}
    subdir: .
  job:
    name: baton
    chdir: false
