"""The GPU's side of a collective. Nothing here loads the driver until a value is on a GPU."""
