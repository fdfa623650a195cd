# @package _global_
# A 39M-parameter GPT on WikiText-103, streamed from the Hub.
defaults:
  - override /model: gpt_40m
  - override /datamodule: wikitext
  - override /optimizer: adamw
  - override /scheduler: cosine

datamodule:
  tokenizer: openai-community/gpt2
  seq_len: 1024
  batch_size: 16
scheduler:
  warmup_steps: 50
trainer:
  max_steps: 500
  gradient_clip_val: 1.0
checkpoint:
  every_n_steps: 100
  keep_last: 3
