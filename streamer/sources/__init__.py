"""The inputs of a pipeline: files, microphones, streams and pushed data."""
