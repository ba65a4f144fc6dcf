"""A minute of synthetic meeting, and the session log of its recognised words."""
