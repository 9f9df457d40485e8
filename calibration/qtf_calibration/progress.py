"""How callers follow long loops."""

from collections.abc import Iterable
from typing import Protocol


class Progress(Protocol):
    def __call__[T](self, items: Iterable[T], description: str, /) -> Iterable[T]: ...


def silently[T](items: Iterable[T], description: str, /) -> Iterable[T]:
    return items
