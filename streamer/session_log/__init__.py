"""The session log: reading, writing and resuming."""
