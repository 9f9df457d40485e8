"""Where mmdetection3d keeps each of the detector's modules."""

from collections.abc import Iterator

from qtempfusion.models.config import DetectorConfig
from qtf_engines.spec import TaskHeads, Voxels

_Pairs = Iterator[tuple[str, str]]
"""Our module's path, and theirs."""
_SWIN_DEPTHS = 2, 2, 6, 2
_BRANCHES = {"z": "height", "size": "dim", "yaw": "rot", "velocity": "vel"}


def their_key(key: str, modules: dict[str, str]) -> str:
    own = max((path for path in modules if key.startswith(f"{path}.")), key=len)
    return modules[own] + key.removeprefix(own)


def module_names(config: DetectorConfig) -> dict[str, str]:
    head = config.spec.head
    return dict(
        [
            *(_camera() if config.camera else ()),
            *_lidar(config),
            *_numbered("fusion.mix", "fusion_layer"),
            *_backbone(config),
            *(_tasks(head) if isinstance(head, TaskHeads) else _queries()),
        ]
    )


def _numbered(ours: str, theirs: str, first: int = 0) -> _Pairs:
    """A unit that they keep as consecutive items of a container."""
    yield f"{ours}.conv", f"{theirs}.{first}"
    yield f"{ours}.norm", f"{theirs}.{first + 1}"


def _chain(ours: str, theirs: str, units: int) -> _Pairs:
    for index in range(units):
        yield from _numbered(f"{ours}.{index}", theirs, 3 * index)


def _named(ours: str, theirs: str) -> _Pairs:
    yield f"{ours}.conv", f"{theirs}.conv"
    yield f"{ours}.norm", f"{theirs}.bn"


def _branch(ours: str, theirs: str) -> _Pairs:
    yield from _named(f"{ours}.0", f"{theirs}.0")
    yield f"{ours}.1", f"{theirs}.1"


def _camera() -> _Pairs:
    swin = "camera.encoder.backbone"
    yield f"{swin}.patch_embed.proj", "img_backbone.patch_embed.projection"
    yield f"{swin}.patch_embed.norm", "img_backbone.patch_embed.norm"
    for stage, depth in enumerate(_SWIN_DEPTHS):
        yield f"{swin}.layers_{stage}.downsample", f"img_backbone.stages.{stage - 1}.downsample"
        yield f"camera.encoder.norms.{stage - 1}", f"img_backbone.norm{stage}"
        for block in range(depth):
            ours, theirs = f"{swin}.layers_{stage}.blocks.{block}", f"img_backbone.stages.{stage}.blocks.{block}"
            yield ours, theirs
            yield f"{ours}.attn", f"{theirs}.attn.w_msa"
            yield f"{ours}.mlp.fc1", f"{theirs}.ffn.layers.0.0"
            yield f"{ours}.mlp.fc2", f"{theirs}.ffn.layers.1"
    for level in range(2):
        yield from _named(f"camera.encoder.merges.{level}.0", f"img_neck.lateral_convs.{level}")
        yield from _named(f"camera.encoder.merges.{level}.1", f"img_neck.fpn_convs.{level}")
    yield from _chain("camera.guide", "view_transform.dtransform", 3)
    yield from _chain("camera.predict", "view_transform.depthnet", 2)
    yield "camera.predict.2", "view_transform.depthnet.6"
    yield from _chain("camera.downsample", "view_transform.downsample", 3)


def _lidar(config: DetectorConfig) -> _Pairs:
    cloud = config.spec.lidar.cloud
    if not isinstance(cloud, Voxels):
        yield "lidar.embed.conv", "pts_voxel_encoder.pfn_layers.0.linear"
        yield "lidar.embed.norm", "pts_voxel_encoder.pfn_layers.0.norm"
        return
    yield from _numbered("lidar.stem", "pts_middle_encoder.conv_input")
    for level in range(len(cloud.steps)):
        ours, theirs = f"lidar.levels.{level}", f"pts_middle_encoder.encoder_layers.encoder_layer{level + 1}"
        for index in range(4):
            yield f"{ours}.units.{index}.conv", f"{theirs}.{index // 2}.conv{index % 2 + 1}"
            yield f"{ours}.units.{index}.norm", f"{theirs}.{index // 2}.bn{index % 2 + 1}"
        last = level == len(cloud.steps) - 1
        yield from _numbered(f"{ours}.step", "pts_middle_encoder.conv_out" if last else f"{theirs}.2")


def _backbone(config: DetectorConfig) -> _Pairs:
    for stage, depth in enumerate(config.bev.depths):
        yield from _chain(f"backbone.stages.{stage}", f"pts_backbone.blocks.{stage}", depth)
        yield from _numbered(f"backbone.laterals.{stage}", f"pts_neck.deblocks.{stage}")


def _tasks(head: TaskHeads) -> _Pairs:
    yield from _named("backbone.shared", "pts_bbox_head.shared_conv")
    for task in range(len(head.sizes)):
        yield from _branch(f"head.classes.{task}", f"pts_bbox_head.task_heads.{task}.heatmap")
        for ours, theirs in (_BRANCHES | {"offset": "reg"}).items():
            yield from _branch(f"head.boxes.{task}.{ours}", f"pts_bbox_head.task_heads.{task}.{theirs}")


def _queries() -> _Pairs:
    decoder = "bbox_head.decoder.0"
    yield "backbone.shared", "bbox_head.shared_conv"
    yield from _branch("head.heatmap", "bbox_head.heatmap_head")
    yield "head.class_embedding", "bbox_head.class_encoding"
    for ours, theirs in {"query": "self", "key": "cross"}.items():
        yield from _numbered(f"head.{ours}_position.0", f"{decoder}.{theirs}_posembed.position_embedding_head")
        yield f"head.{ours}_position.1", f"{decoder}.{theirs}_posembed.position_embedding_head.3"
        yield f"head.{theirs}_attention", f"{decoder}.{theirs}_attn.attn"
    yield "head.feed_forward.0", f"{decoder}.ffn.layers.0.0"
    yield "head.feed_forward.2", f"{decoder}.ffn.layers.1"
    yield "head.norms", f"{decoder}.norms"
    for ours, theirs in (_BRANCHES | {"offset": "center", "classes": "heatmap"}).items():
        yield from _branch(f"head.branches.{ours}", f"bbox_head.prediction_heads.0.{theirs}")
