"""What release 1 left in the token cache. An offline job may rely on it."""

from collections.abc import Container
from pathlib import Path


def single_shard_file(folder: Path, shard: int) -> Path:
    """Return the one file that release 1 kept for a shard.

    It is only read, because a job of that release may still write to it, and sets no busy mark.
    """
    return folder / f"{shard}.cache"


def were_hashed_whole(large_files: list[str], known_hashes: Container[str]) -> bool:
    """Tell whether release 1, which hashed no file in pieces, has hashed all these files.

    Their tokens are then cached under the name that those hashes give. Files are given by stamp.
    """
    return all(stamp in known_hashes for stamp in large_files)
