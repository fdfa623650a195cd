defaults:
  - base
  - _self_
  - model: gpt_40m
  - datamodule: python_stdlib
  - optimizer: adamw
  - scheduler: cosine
  - trainer: default
  - logger: tensorboard
  - callbacks: none
  - experiment: quickstart

experiment_name: ${hydra:runtime.choices.experiment}
