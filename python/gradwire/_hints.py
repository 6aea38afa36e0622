"""What to tell someone who has named an option that there is not."""

import difflib
from collections.abc import Collection

_DENSITY_ELSEWHERE = ("compress_ratio", "compression_ratio")  # In GRACE and in Comprex.


def hint_for(name: str, known: Collection[str]) -> str:
    near = difflib.get_close_matches("density" if name in _DENSITY_ELSEWHERE else name, known, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"The options are {', '.join(known)}."
