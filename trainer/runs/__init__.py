"""A run on disk: checkpoints, resuming, warm starts and audits."""
