accelerator: auto
strategy: auto
precision: auto
