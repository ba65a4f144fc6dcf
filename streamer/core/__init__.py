"""Value types, events, labels and errors that every other package uses."""
