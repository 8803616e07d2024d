"""Bundles on disk and in memory: writing, opening and publishing. Training and serving both stand on this."""
