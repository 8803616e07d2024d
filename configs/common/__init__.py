"""What all four packages use: errors, registries, format versions and paths."""
