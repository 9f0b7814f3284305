from collections.abc import Callable
from typing import Any, final

@final
class CuPyShortcut:
    def __init__(self, cupy: Any) -> None: ...

@final
class TensorFlowShortcut:
    def __init__(self, tf: Any, eager_tensor: type, may_record: Callable[[], bool]) -> None: ...

@final
class JaxShortcut:
    def __init__(self, jax: Any) -> None: ...
