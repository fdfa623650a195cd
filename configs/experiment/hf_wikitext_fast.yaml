# @package _global_
# `hf_wikitext` with Muon, QK-norm, zeroed output projections and a long decay.
defaults:
  - hf_wikitext
  - override /optimizer: muon
  - override /scheduler: wsd

model:
  qk_norm: true
  zero_init: true
scheduler:
  warmup_steps: 0
