"""Insight into data and runs: `inspect`, `plan`, `report` and `compare`."""
