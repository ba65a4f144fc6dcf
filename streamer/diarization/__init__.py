"""Speaker diarization of channels that carry several speakers."""
