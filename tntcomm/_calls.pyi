from typing import Any

from tntcomm._core import Communicator
from tntcomm._names import Call

def run_own(communicator: Communicator, call: Call, x: Any) -> Any: ...
def decline(communicator: Communicator, collective: str, error: Exception) -> None: ...
