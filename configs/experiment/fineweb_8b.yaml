# @package _global_
# 7.4B parameters on 168B tokens of FineWeb-Edu, sharded over all ranks: 16 H100s or more.
defaults:
  - override /model: llama_8b
  - override /datamodule: fineweb_edu_350bt

datamodule:
  tokenizer: openai-community/gpt2
  seq_len: 4096
  batch_size: 1024
  val_tokens: 4194304
optimizer:
  lr: 3e-4
scheduler:
  warmup_steps: 2000
trainer:
  max_steps: 40000
  strategy: fsdp
  log_every_n_steps: 10
  val_check_interval: 500
checkpoint:
  every_n_steps: 1000
