# The optimizer's own rate throughout, with no warm-up. `scheduler=null` means the same.
_target_: torch.optim.lr_scheduler.ConstantLR
factor: 1.0
