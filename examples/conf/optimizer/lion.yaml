_target_: examples.lion.Lion
lr: 3e-4
betas: [0.9, 0.99]
