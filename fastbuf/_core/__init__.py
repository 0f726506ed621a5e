"""The middle of every buffer, and the only door to a backend."""
