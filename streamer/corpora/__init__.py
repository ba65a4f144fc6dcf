"""Readers for labeled corpora, and simulation of recognition errors and audio."""
