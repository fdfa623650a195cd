# @package _global_
# Fine-tune SmolLM2-135M-Instruct on your conversations: add datamodule.path=FILE, FOLDER or GLOB,
# or datamodule=huggingface datamodule.path=ID. The shape, tokenizer and template come from `init_from`.
defaults:
  - override /datamodule: files
  - override /optimizer: adamw
  - override /scheduler: cosine

init_from: HuggingFaceTB/SmolLM2-135M-Instruct
datamodule:
  rows: chat
  seq_len: 1024
  batch_size: 8
  val_tokens: 16384
optimizer:
  lr: 1e-4
  weight_decay: 0.01
scheduler:
  warmup_steps: 5
trainer:
  max_steps: 200
  val_check_interval: 20
checkpoint:
  every_n_steps: 50
  keep_last: 2
