# Warm up, hold, then decay linearly.
name: wsd
decay_fraction: 0.65
min_lr_ratio: 0.0
