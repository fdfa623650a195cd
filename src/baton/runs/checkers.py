"""Other names for `checkpoints.Check` and its two values."""

from baton.runs.checkpoints import Check

Checkers = Check
ALONE = Check.CHECKSUMS
BY_MANIFEST = Check.SIZES
