"""File, concurrency, resource and formatting helpers."""
