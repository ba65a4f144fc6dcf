"""Trained models, installed as the package `streamer_models`."""
