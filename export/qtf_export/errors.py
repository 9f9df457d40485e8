"""Failures whose message is meant for the user."""


class ExportError(RuntimeError):
    """A model cannot be written as a graph that TensorRT would run correctly."""
