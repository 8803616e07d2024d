"""Metrics and scores from a trained model."""
