"""Starts jobs and sees them to their end. `_bootstrap` is the side of the ranks."""
