"""Reading other projects' trained detectors."""
