from typing import Any, final

import numpy as np

CPU: int
CUDA: int
CUDA_HOST: int
CUDA_MANAGED: int
ML_TYPES: dict[str, int]
TYPES: frozenset[str]

@final
class Relabelled:
    def __init__(
        self,
        source: Any,
        device: tuple[int, int] | None = None,
        *,
        as_type: str | None = None,
    ) -> None: ...
    @property
    def was_type(self) -> str | None: ...
    @property
    def was_read_only(self) -> bool: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(self, **options: Any) -> Any: ...
    def to_numpy(self) -> np.ndarray[Any, Any]: ...
