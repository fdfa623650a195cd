"""Writes that a reader sees whole or not at all."""

import os
import uuid
from pathlib import Path


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network filesystems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    temporary = _beside(path)
    try:
        temporary.write_text(text, encoding="utf-8", newline="")
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def point_link(link: Path, target: Path) -> None:
    """Make `link` a relative link to `target`, so that their folder can be moved."""
    relative = target.relative_to(link.parent)
    if link.is_symlink() and link.readlink() == relative:
        return
    if link.is_dir() and not link.is_symlink():  # a copy that followed links made it a folder
        link.rename(_beside(link))
    temporary = _beside(link)
    temporary.symlink_to(relative)
    temporary.replace(link)


def _beside(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.tmp")
