"""Transforms: columns computed from other columns, alike in profiling, training and serving."""
