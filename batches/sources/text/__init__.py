"""Text files: CSV, TSV, JSON Lines, libsvm and libffm."""
