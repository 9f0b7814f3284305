SIMD: str
TYPE_NAMES: tuple[str, ...]
OPS: tuple[str, ...]
TRAITS: dict[str, dict[str, bool]]
NONE_TAG: int
ARRAY_TAG: int
FLATTENED: int
NO_AXIS: int
