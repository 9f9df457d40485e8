"""The files of a deploy folder beside its graphs, and putting a finished one in place."""

import shlex
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import qtf_engines
from qtempfusion.errors import QtfError
from qtf_engines.build import require_recorded
from qtf_engines.deployment import ENGINE_FILE, LOG_FILE, MANIFEST_FILE, ONNX_FILE, Deployment
from qtf_engines.examples import EXAMPLES
from qtf_engines.files import replace_keeping_mode, sha256, write_json

_RUNTIME = Path(qtf_engines.__file__).parent
_BESIDE_THE_RUNTIME = "requirements.txt", "INTERFACE.md"
_SCRIPT = "trtexec.sh"
_REPLACED_FILES = "replaced_files"
"""In the manifest of a directory that is being replaced: the hashes of the files that may still be the old ones."""


def earlier_deployment(folder: Path) -> Deployment | None:
    """Also refuses, before any long work, a folder with files of its own under the usual names."""
    if folder.suffix.lower() in (".onnx", ".engine") or folder.is_file():
        raise QtfError(f"Export writes a folder, with {ONNX_FILE} and its manifest in it. {folder} names a file.")
    earlier = Deployment(folder) if (folder / MANIFEST_FILE).exists() else None
    usual = *_BESIDE_THE_RUNTIME, _SCRIPT, ONNX_FILE, f"{_RUNTIME.name}/__init__.py"
    _refuse_overwriting([*usual, *(earlier.manifest["files"] if earlier else (LOG_FILE,))], folder, earlier)
    engines = {earlier.engine(name): entry["engine"] for name, entry in earlier.graphs.items()} if earlier else {}
    for engine, record in ({folder / ENGINE_FILE: None} | engines).items():
        require_recorded(engine, record)
    return earlier


def _refuse_overwriting(names: Iterable[str], folder: Path, earlier: Deployment | None) -> None:
    recorded = [earlier.manifest["files"], earlier.manifest.get(_REPLACED_FILES, {})] if earlier else []
    for name in names:
        path, digests = folder / name, [files[name] for files in recorded if name in files]
        if path.exists() and not (digests and path.is_file() and sha256(path) in digests):
            cause = "which has been changed since its export" if digests else "which qtf did not write"
            raise QtfError(f"Exporting would overwrite {path}, {cause}. Move it, or choose another directory.")


def add_runtime(draft: Path, manifest: dict[str, Any]) -> None:
    (draft / _RUNTIME.name).mkdir()
    for path in _RUNTIME.glob("*.py"):
        shutil.copyfile(path, draft / _RUNTIME.name / path.name)
    for name in _BESIDE_THE_RUNTIME:
        shutil.copyfile(_RUNTIME / name, draft / name)
    (draft / _SCRIPT).write_text(_trtexec_script(manifest), encoding="utf-8")
    (draft / _SCRIPT).chmod(0o755)


def _trtexec_script(manifest: dict[str, Any]) -> str:
    graph, flags = manifest["onnx"], ["--stronglyTyped"]
    if not manifest["target"]["strongly_typed"]:
        flags = ["--int8"] if graph["int8_share"] else []
        flags += ["--fp16"] if graph["fp16"] else []
        flags += ["--precisionConstraints=obey"]
        for flag, key in {"--layerPrecisions": "fp32_layers", "--layerOutputTypes": "fp32_outputs"}.items():
            flags += [f"{flag}={','.join(f'{name}:fp32' for name in graph[key])}"] * bool(graph[key])
    engine = f"trtexec-{ENGINE_FILE}"
    inputs = ",".join(f"{item['name']}:{EXAMPLES}/0/{item['name']}.bin" for item in manifest["inputs"])
    commands = (
        [
            "trtexec",
            f"--onnx={ONNX_FILE}",
            f"--saveEngine={engine}",
            "--timingCacheFile=trtexec.cache",
            "--noTF32",
            *flags,
        ],
        ["trtexec", f"--loadEngine={engine}", f"--loadInputs={inputs}", "--exportOutput=trtexec-outputs.json"],
    )
    header = (
        "#!/bin/sh",
        "# The build without Python, and a run of the first example.",
        "set -e",
        'PATH="$PATH:/usr/src/tensorrt/bin"  # where NVIDIA\'s Debian packages install trtexec',
        'cd "$(dirname "$0")"',
    )
    return "\n".join([*header, *map(shlex.join, commands), ""])


def install(draft: Path, manifest: dict[str, Any], folder: Path, earlier: Deployment | None) -> Deployment:
    """Other files in `folder` stay. The manifest goes first, so a folder that was left half done fails its hashes."""
    paths = sorted(path for path in draft.rglob("*") if path.is_file())
    manifest["files"] = {path.relative_to(draft).as_posix(): sha256(path) for path in paths}
    _refuse_overwriting(manifest["files"], folder, earlier)
    graphs = {entry["onnx"]["file"]: entry for entry in (manifest, *manifest["baselines"].values())}
    for name, old in earlier.graphs.items() if earlier else ():
        assert earlier
        new = graphs.get(old["onnx"]["file"])
        if new and new["onnx"] == old["onnx"] and earlier.manifest["target"] == manifest["target"]:
            new["engine"] = old["engine"] if earlier.engine(name).exists() else None
        else:  # an engine must never lie beside an ONNX file that it was not built from
            earlier.engine(name).unlink(missing_ok=True)
            earlier.log(name).unlink(missing_ok=True)
    for name in earlier.manifest["files"].keys() - manifest["files"].keys() if earlier else ():
        (folder / name).unlink(missing_ok=True)
    replaced_files = {name: sha256(folder / name) for name in manifest["files"] if (folder / name).exists()}
    write_json(folder / MANIFEST_FILE, manifest | {_REPLACED_FILES: replaced_files})
    for name in manifest["files"]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        replace_keeping_mode(draft / name, folder / name)
    (folder / _SCRIPT).chmod((folder / _SCRIPT).stat().st_mode | stat.S_IXUSR)
    write_json(folder / MANIFEST_FILE, manifest)
    return Deployment(folder)
