"""Sets of scenes: the benchmark's own splits, those of a dataroot's `splits.json`, and a user's list."""

from collections.abc import Collection, Sequence
from pathlib import Path

from qtempfusion.errors import QtfError, unknown
from qtf_engines.files import read_json, read_text

Split = str | Path | Sequence[str]
"""A split's name; scene names, as a list or joined by commas; or a file with one on each line."""
_OFFICIAL = Path(__file__).with_name("official_splits.json")


def known_splits(tables: Path) -> dict[str, list[str]]:
    """Scene names by split. In `v1.0-mini`, `train` and `val` mean `mini_train` and `mini_val`, and so on."""
    splits = {name: [f"scene-{n:04}" for n in numbers] for name, numbers in read_json(_OFFICIAL).items()}
    own = read_json(tables / "splits.json") if (tables / "splits.json").exists() else {}
    if not isinstance(own, dict) or not all(isinstance(names, list) for names in own.values()):
        raise QtfError(f"{tables / 'splits.json'} must map each split's name to a list of scene names.")
    splits |= own
    prefix = tables.name.rpartition("-")[2]
    return splits | {name: splits.get(f"{prefix}_{name}", splits[name]) for name in ("train", "val")} | own


def scene_names(split: Split, tables: Path, present: Collection[str]) -> set[str]:
    """A split may name scenes that are not `present`. In a list, such a name is taken for a slip."""
    splits = known_splits(tables)
    if isinstance(split, str) and split in splits:
        return set(splits[split])
    if isinstance(split, Path) or (isinstance(split, str) and "," not in split and Path(split).is_file()):
        path = Path(split)
        split = read_json(path) if path.suffix.lower() == ".json" else read_text(path).splitlines()
        if not isinstance(split, list):
            raise QtfError(f"{path} must hold a list of scene names. Named splits go into {tables / 'splits.json'}.")
    elif isinstance(split, str) and "," not in split and split.strip() not in present:
        raise unknown("split, scene or file", split, [*splits, *present])
    names = {str(name).strip() for name in (split.split(",") if isinstance(split, str) else split)} - {""}
    for name in sorted(names.difference(present)):
        raise unknown("scene", name, present)
    return names
