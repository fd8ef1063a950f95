"""Hibernal against Docker and restic, in one run on one machine. docs/performance.md has the method."""

import os

os.environ["BUILD"] = "release"
