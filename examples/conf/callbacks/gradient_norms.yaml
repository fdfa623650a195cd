gradient_norms:
  _target_: examples.gradient_norms.GradientNorms
