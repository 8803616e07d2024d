"""Scores and recommendations from a stored model, in Python and for whole files."""
