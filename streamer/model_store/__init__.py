"""Downloading, caching and loading of models."""
