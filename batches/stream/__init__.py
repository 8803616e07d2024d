"""Streams of rows, which producers send over Arrow Flight or which come from Kafka."""
