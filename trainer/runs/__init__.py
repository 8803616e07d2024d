"""A run's folder, on a disk or in an object store: its checkpoints, inputs and outputs, resuming, and audits."""
