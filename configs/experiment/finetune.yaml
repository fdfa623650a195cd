# @package _global_
# Fine-tune SmolLM2-135M on your own files: add datamodule.path=FILE, FOLDER or GLOB.
# The shape and the tokenizer come from `init_from`.
defaults:
  - override /datamodule: files
  - override /optimizer: adamw
  - override /scheduler: cosine

init_from: HuggingFaceTB/SmolLM2-135M
datamodule:
  seq_len: 512
  batch_size: 8
  val_tokens: 16384
optimizer:
  lr: 1e-4
  weight_decay: 0.01
scheduler:
  warmup_steps: 10
trainer:
  max_steps: 200
  val_check_interval: 20
checkpoint:
  every_n_steps: 50
  keep_last: 2
