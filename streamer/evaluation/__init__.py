"""Accuracy, latency and speed measurement."""
