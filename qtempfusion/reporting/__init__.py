"""The HTML report of a run, and pictures of frames."""
