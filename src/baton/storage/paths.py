"""Places that Baton is asked to write to."""

from baton.errors import InputError


def refuse_url(place: str, label: str) -> None:
    """Refuse a URL as a place to write. `Path` would make it a local folder, such as `s3:`.

    `label` is the key, flag or variable that gave `place`. A URL may hold a password, so the
    message shows only its scheme.
    """
    scheme, separator, _ = place.partition("://")
    if separator:
        raise InputError(
            f"{label} is a URL ({scheme}://...), and Baton writes only to a mounted filesystem. "
            "Give a path."
        )
