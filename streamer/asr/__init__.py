"""Speech recognition: the recognizer protocols, the engines, and engine-independent stages."""
