_target_: examples.distil.Distil
teacher: ???
alpha: 0.5
