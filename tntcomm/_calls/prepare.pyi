from typing import Any

from tntcomm._core import Communicator
from tntcomm._names import Call

def run_own(
    communicator: Communicator, call: Call, x: Any, out: Any = None, step_of: str | None = None
) -> Any: ...
def gather_callers(communicator: Communicator, step_of: str | None = None) -> str: ...
def decline(communicator: Communicator, collective: str, error: Exception) -> None: ...
