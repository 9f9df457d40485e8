"""A deploy folder's engines: built when they must be, and reused only when they may be."""

import fcntl
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from qtf_engines.builder import TENSORRT, Builder, build_engine, find_builder
from qtf_engines.deployment import INT8, Deployment
from qtf_engines.errors import EngineError
from qtf_engines.files import sha256, staged
from qtf_engines.plan import read_plan

log = logging.getLogger(__name__)


def build(deployment: Deployment, *, on_host: bool = False) -> None:
    """Make the folder's engine, or for a vehicle that this machine is not, only check that the graph builds.

    `on_host` says that the folder is still to be copied, so that a desktop GPU here does not stand in for it.
    """
    builder = find_builder(deployment.manifest["target"])
    if not deployment.manifest["target"]["vehicle"] or (builder.gpu and (builder.gpu.integrated or not on_host)):
        ensure_engine(deployment, builder)
        return
    deployment.onnx()
    with tempfile.TemporaryDirectory(prefix="qtf-") as temporary_directory:
        engine = Path(temporary_directory, "engine")
        deployment.manifest["host_check"] = _build(deployment, INT8, builder, engine, deployment.log())
    deployment.save_manifest()


def ensure_engine(deployment: Deployment, builder: Builder, graph: str = INT8) -> Path:
    """Return the path of an engine for `builder`. Of concurrent processes, one builds it and the others reuse it."""
    with _lock_engines(deployment.folder):
        return _update_engine(deployment, builder, graph)


def _update_engine(deployment: Deployment, builder: Builder, graph: str) -> Path:
    deployment.reload_manifest()
    path = deployment.engine(graph)
    if reason := _get_rebuild_reason(deployment, graph, builder):
        require_recorded(path, deployment.graphs[graph]["engine"])
        log.log(logging.WARNING if path.exists() else logging.INFO, "Building %s: %s.", path, reason)
        with staged(path) as temporary_path:
            record = _build(deployment, graph, builder, temporary_path, deployment.log(graph))
            # In this order, a kill never leaves an engine that the manifest does not know.
            if path.exists():
                shutil.copymode(path, temporary_path)
                path.unlink()
            deployment.graphs[graph]["engine"] = record | {"sha256": sha256(temporary_path)}
            deployment.save_manifest()
    else:
        log.info("Reusing %s: it was built from this ONNX file, by this TensorRT and for this GPU.", path)
    return path


def load_engine(deployment: Deployment, builder: Builder, graph: str = INT8) -> bytes:
    """Return a serialized engine for `builder`. For a read-only directory without one, it is built and not stored."""
    # The lock covers the read, since a process with another GPU model replaces the file.
    with _lock_engines(deployment.folder):
        if os.access(deployment.folder, os.W_OK) or not (reason := _get_rebuild_reason(deployment, graph, builder)):
            return _update_engine(deployment, builder, graph).read_bytes()
    log.warning("Building a temporary engine: %s, and %s is read-only.", reason, deployment.folder)
    with tempfile.TemporaryDirectory(prefix="qtf-") as temporary_directory:
        engine = Path(temporary_directory, "engine")
        _build(deployment, graph, builder, engine, engine.with_suffix(".log"))
        return engine.read_bytes()


@contextmanager
def _lock_engines(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would leave it locked while a forked child has a duplicate
        os.close(descriptor)


def is_recorded(engine: Path, record: dict[str, Any] | None) -> bool:
    return record is not None and record["sha256"] == sha256(engine)


def require_recorded(engine: Path, record: dict[str, Any] | None) -> None:
    """Raise `EngineError` if `engine` exists and is not the one that its `record` in the manifest describes."""
    if engine.exists() and not is_recorded(engine, record):
        raise EngineError(f"{engine} is not the engine that qtf built here, and would be replaced. Move or remove it.")


def _get_rebuild_reason(deployment: Deployment, graph: str, builder: Builder) -> str | None:
    deployment.onnx(graph)
    entry, engine = deployment.graphs[graph], deployment.engine(graph)
    record = entry["engine"]
    if not engine.is_file():
        return "there is none yet"
    if record is None or not is_recorded(engine, record):
        return "the manifest does not know where the present one came from"
    if record["source"] != entry["onnx"]["sha256"]:
        return "the present one was built from another ONNX file"
    if (record["builder"], record["version"]) != (builder.name, builder.version):
        return f"the present one is from {record['builder']} {record['version']}, not {builder.name} {builder.version}"
    other_model = builder.name == TENSORRT and builder.gpu is not None and record["gpu"] != builder.gpu.model
    if other_model or not set(builder.capabilities) <= set(record["capabilities"]):
        return f"the present one is for {record['gpus']}, not {builder.gpus}"
    return None


def _build(deployment: Deployment, graph: str, builder: Builder, engine: Path, log_path: Path) -> dict[str, Any]:
    entry, typed = deployment.graphs[graph]["onnx"], deployment.manifest["target"]["strongly_typed"]
    build_engine(builder, deployment.onnx(graph, check=False), engine, log_path, entry, strongly_typed=typed)
    plan = read_plan(log_path.read_text(errors="replace"), entry["multiply_adds"], entry["float_layers"])
    return {
        "source": entry["sha256"],
        "builder": builder.name,
        "version": builder.version,
        "gpu": builder.gpu and builder.gpu.model,
        "capabilities": builder.capabilities,
        "gpus": builder.gpus,
        "plan": plan and asdict(plan),
    }


def describe_build(manifest: dict[str, Any]) -> list[str]:
    """In words, what the last build or check found."""
    record = manifest["engine"] or manifest["host_check"]
    if record is None:
        return []
    by = f"{record['builder']} {record['version']}"
    if manifest["engine"]:
        lines = [f"Built with {by} for {record['gpus']}. Building does not run it: `verify` does, on a GPU."]
    else:
        command = "`python -m qtf_engines build` in it"
        if not manifest["target"]["strongly_typed"]:
            command = "`./trtexec.sh` in it: JetPack 5 and DRIVE OS 6 have Python 3.8, and the runtime needs 3.10"
        lines = [
            f"The graph builds with {by}. That was only a check, since an engine for {manifest['target']['name']} "
            f"must be built on it: copy the directory there, and run {command}."
        ]
    if plan := record["plan"]:
        layers = len(plan.get("int8_layers", ())), len(manifest["onnx"]["multiply_adds"])
        lines.append(
            f"TensorRT's plan has {plan['int8_share']:.1%} of the weighted multiply-adds on int8 operands"
            + (", in {} of {} layers.".format(*layers) if layers[1] else ".")
        )
        if blocks := manifest["onnx"]["attention_blocks"]:
            lines.append(f"It fused {plan['fused_attention']} of {blocks} attention blocks.")
            if manifest["onnx"]["fp16"]:
                lines[-1] += " This builder ignores the target's fp16 flag, and fusing needs fp16."
        if demoted := plan.get("demoted_layers"):
            lines.append(f"Quantized, but run in float: {', '.join(demoted)}.")
    return lines
