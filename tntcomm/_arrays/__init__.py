"""Nested values: their leaves, their description, and their layout as one stream."""
