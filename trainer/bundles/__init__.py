"""Writes, opens and publishes bundles.

A bundle holds a trained model in the form that scoring needs. Training and serving both build on this package.
"""
