"""Batch processing of a directory of meetings, locally or on a Dask cluster."""
