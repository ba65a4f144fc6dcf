"""The command handlers."""
