_target_: examples.hinge.Hinge
beta: 0.1
imitation: 0.2
