"""Capture from microphones and system audio."""
