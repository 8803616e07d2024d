"""What all four packages share: errors, registries, format versions and paths."""
