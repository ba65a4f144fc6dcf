"""Reading of CSV and EAF exports that a user has edited."""
