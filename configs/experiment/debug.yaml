# @package _global_
# Seconds on any machine, with no network.
defaults:
  - override /model: tiny

datamodule:
  tokenizer: bytes
  seq_len: 64
  batch_size: 12
  val_tokens: 4096
optimizer:
  lr: 3e-3
scheduler:
  warmup_steps: 5
trainer:
  max_steps: 20
  val_check_interval: 10
  sample_tokens: 16
  compile: false
checkpoint:
  every_n_steps: 10
