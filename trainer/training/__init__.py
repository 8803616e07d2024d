"""A training job: its setup, its feeds, the loop and its callbacks."""
