# @package _global_
# Goes on top of any experiment, and keeps its data, batch, length, width and depth.
defaults:
  - override /optimizer: muon
  - override /scheduler: wsd

model:
  qk_norm: true
  tie_embeddings: false
  init_gain: 0.11
  zero_init: true
  zero_head: true
optimizer:
  lr: 0.045
  embedding_lr: 0.045
  head_lr: 0.022
  adamw_lr: 0.015
  betas: [0.8, 0.95]
  weight_decay: 0.0
  momentum_warmup_steps: 500
  split_heads: true
  neuron_norm: true
  base_width: 128
  critical_batch_tokens: 8192
  finetune_factor: 0.1
scheduler:
  warmup_steps: 0
