"""Hashing and grouping of 64-bit keys, with their compiled kernels. Encoders and embedding tables both use them."""
