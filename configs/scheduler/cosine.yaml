name: cosine
min_lr_ratio: 0.1
