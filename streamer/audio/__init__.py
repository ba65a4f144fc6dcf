"""Audio decoding, buffering, echo cancellation, voice activity detection and prosody."""
