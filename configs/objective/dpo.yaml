# Direct Preference Optimization against `init_from`, on datamodule.rows=preference.
_target_: baton.training.objectives.dpo.DPO
beta: 0.1
loss: sigmoid  # or sigmoid_norm, or ipo
