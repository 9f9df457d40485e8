"""Value constraints for the fields of a dataclass. A field may be a number or a tuple of numbers. NaN never passes."""

from collections.abc import Callable, Sequence

from qtf_engines.errors import QtfError

_DEFAULT_MAXIMUM = 4096
MAX_MAGNITUDE = 10**9


def _require_all(owner: object, names: Sequence[str], is_valid: Callable[[float], bool], expected: str) -> None:
    for name in names:
        value = getattr(owner, name)
        numbers = value if isinstance(value, tuple | list) else (value,)
        if not numbers:
            raise QtfError(f"{name} must not be empty")
        if not all(map(is_valid, numbers)):
            raise QtfError(f"{name} must be {expected}, not {value}")


def require_positive(owner: object, *names: str, maximum: float = _DEFAULT_MAXIMUM) -> None:
    _require_all(owner, names, lambda number: 0 < number <= maximum, f"positive and at most {maximum:,}")


def require_between(owner: object, *names: str, minimum: float, maximum: float = MAX_MAGNITUDE) -> None:
    _require_all(owner, names, lambda number: minimum <= number <= maximum, f"from {minimum:,} to {maximum:,}")


def require_finite(owner: object, *names: str) -> None:
    require_between(owner, *names, minimum=-MAX_MAGNITUDE)


def require_probability(owner: object, *names: str) -> None:
    _require_all(owner, names, lambda number: 0 < number < 1, "positive and less than 1")


def require_increasing(owner: object, *names: str) -> None:
    require_finite(owner, *names)
    for name in names:
        numbers = list(getattr(owner, name))
        if numbers != sorted(set(numbers)):
            raise QtfError(f"{name} must be strictly increasing, not {tuple(numbers)}")


def require_unique(name: str, items: Sequence[str], item_kind: str) -> None:
    if not 0 < len(items) == len(set(items)):
        raise QtfError(f"{name} must list at least one {item_kind}, and none twice")
