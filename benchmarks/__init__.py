"""Benchmarks of fastbuf against other replay buffers. docs/performance.md states the method."""
