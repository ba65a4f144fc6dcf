"""Training and tuning of the scorers and the annotator."""
