_target_: examples.z_loss.z_loss
weight: 1e-4
