"""Every private name of JAX that tntcomm uses. Each is looked up only when it is needed."""

import importlib
from typing import Any


def batched_device_put() -> Any:
    return importlib.import_module("jax._src.lib").xla_client.batched_device_put
