"""Failures whose message is meant for the user."""


class CalibrationError(ValueError):
    """A model, its data or an option cannot be used. The message names the cause and the remedy."""
