"""Turns Arrow arrays into NumPy values and lengths. It needs no torch, so serving runs the same code as training."""
