"""Models that score labelled rows."""
