# Freeze the model of `init_from`, and train a low-rank update of its linear layers.
name: lora
