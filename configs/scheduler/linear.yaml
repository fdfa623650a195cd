name: linear
min_lr_ratio: 0.0
