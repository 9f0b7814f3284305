from collections.abc import Callable
from typing import Any, final

@final
class PyTorchShortcut:
    def __init__(self, torch: Any) -> None: ...

@final
class TensorFlowShortcut:
    def __init__(
        self, eager_tensor: type, is_eager: Callable[[], bool], may_record: Callable[[], bool]
    ) -> None: ...

@final
class JaxShortcut:
    def __init__(self, jax: Any) -> None: ...
