# The built-in loss. An option of your own names a `_target_`.
{}
