# @package _global_
# A byte-level model learns Python's standard library, with no network and no GPU.
defaults:
  - override /model: gpt_1m
  - override /optimizer: muon
  - override /scheduler: wsd

model:
  qk_norm: true
  zero_init: true
datamodule:
  tokenizer: bytes
  seq_len: 256
  batch_size: 16
  val_tokens: 65536
scheduler:
  warmup_steps: 0
trainer:
  max_steps: 200
  log_every_n_steps: 10
  val_check_interval: 50
  sample_tokens: 200
  compile: false
checkpoint:
  every_n_steps: 50
