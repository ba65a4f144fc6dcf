"""Dialogue act decoding: words in, acts out. It uses no event loop, threads, clocks or files."""
