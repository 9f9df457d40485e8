"""A deploy folder, as its manifest describes it."""

from pathlib import Path
from typing import Any

from qtf_engines.errors import QtfError
from qtf_engines.files import check_format, read_json, sha256, write_json
from qtf_engines.manifest import parse_manifest
from qtf_engines.migrations import migrate_manifest

ONNX_FILE, ENGINE_FILE, LOG_FILE, MANIFEST_FILE = "model.onnx", "model.engine", "build.log", "manifest.json"
INT8 = "int8"
"""The deployed graph. The others, `fp16` and `fp32`, are the unquantized model."""


class Deployment:
    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self.reload_manifest()

    def reload_manifest(self) -> None:
        path = self.folder / MANIFEST_FILE
        if not path.is_file():
            raise QtfError(f"{self.folder} is not a deploy folder: it has no {MANIFEST_FILE}. `qtf export` makes one.")
        stored = read_json(path)
        check_format(stored, path)
        try:
            self.manifest: dict[str, Any] = migrate_manifest(stored)
            self.spec = parse_manifest(self.manifest)
            """None for a model that is not qtf's detector."""
        except (AttributeError, KeyError, TypeError, ValueError) as error:  # migration precedes validation
            cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
            raise QtfError(f"{path} is damaged: {cause}. Export or copy the directory again.") from error
        self.graphs: dict[str, dict[str, Any]] = {INT8: self.manifest, **self.manifest["baselines"]}
        """Each has an `onnx` and an `engine` entry."""
        names = [*self.manifest["files"], *(graph["onnx"]["file"] for graph in self.graphs.values())]
        if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
            raise QtfError(f"{path} names a file outside its folder: {outside[0]}.")

    def onnx(self, graph: str = INT8, *, check: bool = True) -> Path:
        entry = self.graphs[graph]["onnx"]
        path = self.folder / str(entry["file"])
        if not path.is_file() or (check and sha256(path) != entry["sha256"]):
            raise QtfError(f"{path} is not the file that its manifest describes. Export or copy it again.")
        return path

    def engine(self, graph: str = INT8) -> Path:
        return (self.folder / str(self.graphs[graph]["onnx"]["file"])).with_suffix(".engine")

    def log(self, graph: str = INT8) -> Path:
        return self.folder / LOG_FILE if graph == INT8 else self.engine(graph).with_suffix(".log")

    def changed_files(self) -> list[str]:
        files = self.manifest["files"].items()
        return [
            name for name, digest in files if not (self.folder / name).is_file() or sha256(self.folder / name) != digest
        ]

    def save_manifest(self) -> None:
        write_json(self.folder / MANIFEST_FILE, self.manifest)
