"""Transforms compute columns from other columns. Profiling, training and serving all run the same code."""
