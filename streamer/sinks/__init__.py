"""Event sinks: JSON Lines, MQTT and the terminal view."""
