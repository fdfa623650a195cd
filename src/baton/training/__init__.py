"""Training under Lightning: the module, optimizers, sharding, saving and reporting."""
