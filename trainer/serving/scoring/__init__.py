"""Scores rows and recommends items with a stored model, in memory and for whole files."""
