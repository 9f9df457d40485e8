"""Failures whose message is meant for the user."""

from collections.abc import Iterable
from difflib import get_close_matches

_MOST_LISTED = 16


class QtfError(ValueError):
    """Bad input, or a step out of order. The message names the cause and the remedy."""


class FrameError(QtfError):
    """A frame does not fit the detector that it was given to."""


class EngineError(QtfError):
    """An engine cannot be built or run."""


def unknown(kind: str, name: str, known: Iterable[str]) -> QtfError:
    names = list(known)
    close = get_close_matches(name, names, n=1)
    hint = f" Did you mean '{close[0]}'?" if close else ""
    listed = ", ".join(names[:_MOST_LISTED]) + f" and {len(names) - _MOST_LISTED} more" * (len(names) > _MOST_LISTED)
    return QtfError(f"There is no {kind} {name!r}.{hint} Choose from: {listed or '(none)'}.")
