"""Configuration, construction and execution of one run."""
