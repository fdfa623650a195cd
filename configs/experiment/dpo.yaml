# @package _global_
# Tune SmolLM2-135M-Instruct on your preference pairs: add datamodule.path=FILE, FOLDER or GLOB, or
# datamodule=huggingface datamodule.path=ID. The shape, tokenizer and reference come from `init_from`.
defaults:
  - override /datamodule: files
  - override /objective: dpo
  - override /optimizer: adamw
  - override /scheduler: cosine

init_from: HuggingFaceTB/SmolLM2-135M-Instruct
datamodule:
  rows: preference
  seq_len: 2048  # must hold a prompt and both of its replies
  batch_size: 8
  val_tokens: 32768
optimizer:
  lr: 1e-6
  weight_decay: 0.0
scheduler:
  warmup_steps: 10
trainer:
  max_steps: 200
  val_check_interval: 20
checkpoint:
  every_n_steps: 50
  keep_last: 2
