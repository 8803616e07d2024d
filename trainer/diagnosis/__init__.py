"""Looks rows over for what would mislead a model or its figures. Training and `inspect` both use it."""
