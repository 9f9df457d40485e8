"""Progress bars on stderr."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from qtf_calibration import ranks

console = Console(stderr=True, highlight=False, markup=False, soft_wrap=True, quiet=ranks.rank() > 0)


def track[T](items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    columns = TextColumn("{task.description:<34}", markup=False), BarColumn(28), MofNCompleteColumn()
    with Progress(*columns, TimeElapsedColumn(), console=console, redirect_stdout=False) as progress:
        yield from progress.track(items, total=total, description=description)


@contextmanager
def stage(description: str) -> Iterator[None]:
    """One long step."""
    for _ in track([0], description):
        yield
