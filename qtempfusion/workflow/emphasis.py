"""Where noise matters in a detector's outputs: where the float model sees an object."""

from functools import partial

import torch
from torch import Tensor

from qtempfusion.training.loop import Loss
from qtf_calibration.objective import Objective
from qtf_engines.proposals import CODE_CHANNELS
from qtf_engines.spec import OccupancyHead, QueryHead, SparseHead, Spec, TaskHeads

_Tensors = dict[str, Tensor]


def detector_objective(spec: Spec, loss: Loss | None) -> Objective:
    return Objective(loss, partial(_importance, spec), _pair_queries if isinstance(spec.head, QueryHead) else None)


def _importance(spec: Spec, outputs: _Tensors) -> _Tensors:
    """The state's noise comes back in the next frame."""
    if isinstance(spec.head, OccupancyHead):
        solidity = outputs["densities"].sum(dim=2, keepdim=True)
        return {"means": solidity, "whitening": solidity[..., None]}
    if isinstance(spec.head, SparseHead):
        scores = outputs["query_logits"].sigmoid()
        return {"query_logits": scores, "query_boxes": scores.amax(dim=2, keepdim=True)}
    confidence = outputs["heatmap"].sigmoid()
    per_cell = confidence.amax(dim=1, keepdim=True)
    factors = {"heatmap": confidence, "boxes": per_cell, "attributes": per_cell, "next_state": per_cell}
    if isinstance(spec.head, TaskHeads):
        per_task = torch.stack([part.amax(dim=1) for part in confidence.split(list(spec.head.sizes), dim=1)], dim=1)
        factors["boxes"] = per_task.repeat_interleave(CODE_CHANNELS, dim=1)
    if isinstance(spec.head, QueryHead):
        factors["query_boxes"] = factors["query_logits"] = outputs["query_scores"][..., None]
    return factors


def _pair_queries(outputs: _Tensors, reference: _Tensors) -> _Tensors:
    """Noise reorders the queries and exchanges a few. Those have no twin to compare, but show in the heatmap."""
    paired, rows = (reference["queries"][:, :, None] == outputs["queries"][:, None]).max(dim=2)
    samples = torch.arange(len(rows), device=rows.device)[:, None]
    for name in ("query_scores", "query_logits", "query_boxes"):
        ordered = outputs[name][samples, rows]
        outputs[name] = ordered.where(paired.view(*rows.shape, *[1] * (ordered.ndim - 2)), reference[name])
    return outputs
