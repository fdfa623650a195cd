# Muon for the blocks' matrices; AdamW, at adamw_lr, for embedding, head and norms.
name: muon
lr: 0.02
adamw_lr: 0.01
weight_decay: 0.0
