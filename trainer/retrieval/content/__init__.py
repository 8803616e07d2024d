"""Recommends items that have no events yet, by their text and attributes."""
