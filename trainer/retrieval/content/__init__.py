"""Items that have no events, placed by their text and attributes."""
