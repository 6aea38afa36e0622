"""The keywords of the classes that need no server. The C++ library checks their values."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from gradwire._hints import hint_for


class PeerOptions(TypedDict, total=False):
    """docs/reference/collectives.md explains each of these, and the operations' too.

    None means the default.
    """

    peers: str | Sequence[str] | None
    rank: int | None
    world_size: int | None
    listen: str | None
    token: str | None
    token_file: str | os.PathLike[str] | None
    insecure: bool | None
    timeout: float | None
    round_timeout: float | None
    http: str | None


def check_names(options: Mapping[str, object], kind: type) -> None:
    known = kind.__annotations__
    for name in options:
        if name not in known:
            raise TypeError(f"there is no option {name!r} here. {hint_for(name, known)}")


def fill(native: object, options: Mapping[str, Any]) -> None:
    """Sets those of the options that `native` has."""
    for name, value in options.items():
        if value is None or not hasattr(native, name):
            continue
        try:
            setattr(native, name, value)
        except TypeError:
            shown = type(value).__name__ if name == "token" else repr(value)[:200]
            raise TypeError(
                f"{name} cannot be {shown}. See docs/reference/collectives.md"
            ) from None
