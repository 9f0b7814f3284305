"""Turns a call's arguments and values into an operation, and that into a result."""
