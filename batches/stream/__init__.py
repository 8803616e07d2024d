"""Rows that producers send over Arrow Flight."""
