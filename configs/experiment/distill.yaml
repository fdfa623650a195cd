# @package _global_
# A new 38M-parameter GPT learns from a teacher on WikiText-103: add objective.teacher=MODEL.
# The tokenizer is that of the SmolLM2 family. Any other teacher needs its own datamodule.tokenizer.
defaults:
  - override /model: gpt_40m
  - override /datamodule: wikitext
  - override /objective: distill
  - override /optimizer: adamw
  - override /scheduler: cosine

datamodule:
  tokenizer: HuggingFaceTB/SmolLM2-135M
  seq_len: 1024
  batch_size: 16
scheduler:
  warmup_steps: 50
trainer:
  max_steps: 500
checkpoint:
  every_n_steps: 100
  keep_last: 3
