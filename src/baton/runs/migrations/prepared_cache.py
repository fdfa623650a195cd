"""What `baton prepare` may ask of a token cache that release 1 filled."""

from baton.config.schema import DataConfig


def may_read_ahead(data: DataConfig) -> bool:
    """Tell whether preparing may survey the corpus, and read a window past the run's last step.

    Release 1 cached neither for its data order, and a job with no network could not add them.
    """
    return data.order != 1
