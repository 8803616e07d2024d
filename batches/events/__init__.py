"""Reads raw logs of user, item and time, and makes histories, negatives and splits from them."""
