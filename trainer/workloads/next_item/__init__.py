"""Models that recommend the next item, from a log."""
