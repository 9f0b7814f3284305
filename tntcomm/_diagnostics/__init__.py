"""The text of errors and warnings, and traces."""
