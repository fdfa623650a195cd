"""A head that release 2 trained apart from the embedding, under a config that ties the two."""

from baton.errors import InputError
from baton.runs.checkpoints import STATE, Checkpoint


def trained_apart(checkpoint: Checkpoint, tied_names: list[str]) -> bool:
    """Whether the optimizer held several of these weights of a `transformers` model.

    A tied weight is in the optimizer once, under its first name.
    """
    from baton.engine.checkpoint import pickling

    try:
        [groups] = pickling.load(checkpoint.path / STATE)["baton"]["groups"]
    except InputError:  # a callback's state may need classes that only training has at hand
        return False
    trained = {name for group in groups for name in group}
    return len(trained & {f"model.model.{name}" for name in tied_names}) > 1
