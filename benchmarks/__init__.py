"""Measurements of qtf beside its peers. `python -m benchmarks --help` lists them."""
