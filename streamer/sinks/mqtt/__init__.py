"""The MQTT publisher, subscriber and embedded broker."""
