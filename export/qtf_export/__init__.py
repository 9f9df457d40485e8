"""A quantized model to an ONNX graph with explicit Q/DQ nodes."""
