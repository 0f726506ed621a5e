"""Plumbing that knows nothing of buffers."""
