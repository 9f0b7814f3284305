"""How a framework's native ops call the engine."""
