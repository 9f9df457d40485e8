"""A captured model with quantizers in it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from qtf_calibration.arithmetic import top_level
from qtf_calibration.attention import WRITTEN_OUT
from qtf_calibration.capture import capture
from qtf_calibration.eager import cast_to_float32, copy_module, move_tensors
from qtf_calibration.errors import CalibrationError
from qtf_calibration.modules import Layer, Quantizer, Unit
from qtf_calibration.placement import place_quantizers
from qtf_calibration.selection import find_selected_row_counts
from qtf_calibration.signature import Call, Signature, Tensors
from qtf_calibration.weighted import extract_layers


def float_copy(model: nn.Module) -> nn.Module:
    """In float32 and evaluation mode."""
    return copy_module(model).float()


class QuantizedModel(nn.Module):
    """Is called like the model that it was made from, at any batch size if it has a batch axis.

    That model is left untouched.
    """

    def __init__(
        self,
        model: nn.Module,
        example: Call,
        *,
        bits: int = 8,
        attention: bool = False,
        device: torch.device | str = "cpu",
    ) -> None:
        """With `attention`, the attention products that TensorRT can fuse in int8 are quantized too."""
        super().__init__()
        self.bits, top = bits, top_level(bits)
        model = float_copy(model).to(device)
        example = move_tensors(cast_to_float32(example), device)
        self.signature = Signature(model, example)
        self.graph = capture(
            model, self.signature, self.signature.flatten(example), dict(WRITTEN_OUT) if attention else {}
        )
        row_counts = zip(self.signature.outputs.names, find_selected_row_counts(self.graph.graph), strict=True)
        self.row_counts = {name: count for name, count in row_counts if count}
        """The outputs whose rows follow a top-k selection, and so have no fixed order, each with its k."""
        extract_layers(self.graph)
        place_quantizers(self.graph, top, attention=attention)
        self.graph.delete_all_unused_submodules()
        used = {node.target for node in self.graph.graph.find_nodes(op="get_attr")}
        for name in [name for name, _ in self.graph.named_buffers(recurse=False, remove_duplicate=False)]:
            if name not in used:
                delattr(self.graph, name)
        calls = [getattr(self.graph, node.target) for node in self.graph.graph.nodes if node.op == "call_module"]
        self.units = [item for item in calls if isinstance(item, Unit)]
        self.layers = [item for item in calls if isinstance(item, Layer)]
        self.quantizers = [item for item in calls if isinstance(item, Quantizer)]
        if not self.layers:
            raise CalibrationError("The model has no convolution or linear layer to quantize.")
        self.to(device).requires_grad_(False)

    @property
    def device(self) -> torch.device:
        return self.layers[0].weight.device

    @property
    def int8_share(self) -> float:
        """Of the weighted layers' multiply-adds."""
        quantized = sum(layer.multiply_adds for layer in self.layers if not layer.kept_float)
        return quantized / sum(layer.multiply_adds for layer in self.layers)

    def run(self, inputs: Mapping[str, Tensor]) -> Tensors:
        """Flat, named inputs to flat, named outputs."""
        results = []
        for piece, real in self.signature.pieces(inputs):
            outputs = self.graph(*(tensor.to(self.device) for tensor in piece.values()))
            if real is None:
                return dict(zip(self.signature.outputs.names, outputs, strict=True))
            results.append([output[:real] for output in outputs])
        return dict(zip(self.signature.outputs.names, map(torch.cat, zip(*results, strict=True)), strict=True))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The outputs are on the device that the inputs came from."""
        inputs = self.signature.flatten(Call(args, kwargs))
        device = next(iter(inputs.values())).device
        return self.signature.outputs.rebuild([item.to(device) for item in self.run(inputs).values()])

    @contextmanager
    def in_float(self) -> Iterator[None]:
        """Within this, it computes what the original model does."""
        before = {unit: unit.bypassed for unit in self.units}
        for unit in before:
            unit.bypassed = True
        try:
            yield
        finally:
            for unit, bypassed in before.items():
                unit.bypassed = bypassed

    def keep_float(self, pattern: str) -> None:
        """`pattern` is a module path, which takes everything under it, and may hold `*` and `?`."""
        globs = pattern, f"{pattern}.*", f"{pattern}#*"
        matched = [unit for unit in self.units if any(fnmatchcase(unit.name, glob) for glob in globs)]
        if not matched:
            names = [unit.name for unit in self.units]
            similar = get_close_matches(pattern, names, cutoff=0.4) or names[:3]
            raise CalibrationError(
                f"The pattern '{pattern}' matches no layer. Layers have names like {', '.join(similar)}."
            )
        for unit in matched:
            unit.kept_float = True

    def learned(self) -> Tensors:
        owners = {f"{item.units[0].name}:input": item for item in self.quantizers} | {u.name: u for u in self.units}
        return {f"{name}:{key}": value for name, owner in owners.items() for key, value in owner.state_dict().items()}

    def state(self) -> Tensors:
        """All that calibration and training change, keyed by module path so that it outlives the graph."""
        return self.learned() | {f"{unit.name}:kept_float": torch.tensor(unit.kept_float) for unit in self.units}

    def snapshot(self) -> Tensors:
        return {key: value.clone() for key, value in self.state().items()}

    def restore(self, snapshot: Mapping[str, Tensor]) -> None:
        learned = self.learned()
        stored = {key: value.shape for key, value in snapshot.items() if not key.endswith(":kept_float")}
        if differing := stored.items() ^ {key: value.shape for key, value in learned.items()}.items():
            name = min(differing)[0].partition(":")[0]
            raise CalibrationError(f"The model is no longer the one that was calibrated: see {name}. Calibrate again.")
        for key, value in learned.items():
            value.copy_(snapshot[key])
        for unit in self.units:
            unit.kept_float = bool(snapshot[f"{unit.name}:kept_float"])

    def placement(self) -> str:
        """One line per quantizer: who reads it, and what may be done to its channels."""
        return "\n".join(
            f"{', '.join(unit.name for unit in item.units)} <- {item.freedom.name.lower()}" for item in self.quantizers
        )
