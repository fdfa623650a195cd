# @package _global_
# 124M parameters on 5B tokens of FineWeb-Edu. It fits one GPU, so it is replicated.
defaults:
  - override /model: gpt_124m
  - override /datamodule: fineweb_edu

datamodule:
  tokenizer: openai-community/gpt2
  seq_len: 1024
  batch_size: 512
  val_tokens: 4194304
optimizer:
  lr: 1e-3
scheduler:
  warmup_steps: 500
trainer:
  max_steps: 10000
  strategy: ddp
  log_every_n_steps: 10
  val_check_interval: 500
checkpoint:
  every_n_steps: 1000
