"""The half of a task that needs no model: what its label column holds, and its encoding."""
