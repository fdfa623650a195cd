# @package _global_
# 1.1B parameters on 21B tokens of FineWeb-Edu, sharded inside each node.
defaults:
  - override /model: gpt_1b
  - override /datamodule: fineweb_edu_100bt

datamodule:
  tokenizer: openai-community/gpt2
  seq_len: 2048
  batch_size: 512
  val_tokens: 4194304
optimizer:
  lr: 4e-4
scheduler:
  warmup_steps: 1000
trainer:
  max_steps: 20000
  strategy: hsdp
  log_every_n_steps: 10
  val_check_interval: 500
checkpoint:
  every_n_steps: 1000
