"""The kinds of stream, each with its own way to know what has been trained."""
