name: adamw
lr: 3e-4
betas: [0.9, 0.95]
weight_decay: 0.1
