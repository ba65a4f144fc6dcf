"""Readers for the transcript and subtitle formats of other tools."""
