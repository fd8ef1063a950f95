"""Hibernal against Docker, in one run on one machine. docs/performance.md has the method."""
