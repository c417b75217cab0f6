"""Runs an unmodified program and watches its launches."""
