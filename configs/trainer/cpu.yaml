# Stay off the GPUs of a machine that has some.
accelerator: cpu
