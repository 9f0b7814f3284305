"""Queues operations and advances them, without Python."""
