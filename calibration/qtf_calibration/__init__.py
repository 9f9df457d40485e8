"""Quantizing any `nn.Module` under TensorRT's rules. Start reading at `calibration` and `training`."""
