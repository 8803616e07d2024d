"""Fills the gaps in a config from the training rows, and fits the encoders' statistics."""
