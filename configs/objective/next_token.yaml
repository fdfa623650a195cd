# Predict each next token, by the `loss`. An option of your own names a `_target_`.
{}
