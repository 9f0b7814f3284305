"""Runs each rank's callbacks, and makes what any of them decides hold on all ranks."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras

from tntcomm.keras import _hooks, _private, _saving
from tntcomm.keras._replica import Replica
from tntcomm.keras._state import Key
from tntcomm.keras._together import together
from tntcomm.keras.callbacks import Callback

_WRITERS = (
    keras.callbacks.BackupAndRestore,
    keras.callbacks.CSVLogger,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.OrbaxCheckpoint,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.RemoteMonitor,
    keras.callbacks.TensorBoard,
)
_STOP_FLAGS = {"test": "stop_evaluating", "predict": "stop_predicting"}
_BEGINNINGS = ("on_epoch_begin", "on_test_begin", "on_predict_begin")


class _Player(NamedTuple):
    callback: keras.callbacks.Callback
    kind: str
    runs_everywhere: bool
    gets_own_logs: bool


class _News(NamedTuple):
    stops: bool
    assigned: list[Key]
    resumed_epoch: int | None
    epoch_logs: dict[str, Any] | None


def _players(callbacks: Any, verbose: Any) -> list[_Player]:
    given = (
        callbacks.callbacks if isinstance(callbacks, keras.callbacks.CallbackList) else callbacks
    )
    players = []
    for each in keras.tree.flatten(given or []):
        choice = each if isinstance(each, Callback) else Callback(each)
        callback, everywhere = choice.callback, choice.run_on_all_ranks
        writer = next((kind for kind in _WRITERS if isinstance(callback, kind)), None)
        everywhere = writer is None if everywhere is None else everywhere
        kind = (writer or type(callback)).__qualname__
        players.append(_Player(callback, kind, everywhere, not choice.aggregate_logs))
    if verbose != 0 and all(player.kind != "ProgbarLogger" for player in players):
        players += _players(keras.callbacks.ProgbarLogger(), 0)
    return players


@contextlib.contextmanager
def _silence() -> Iterator[None]:
    was_on = keras.config.is_interactive_logging_enabled()
    keras.config.disable_interactive_logging()
    try:
        yield
    finally:
        if was_on:
            keras.config.enable_interactive_logging()


class CallbackSync(keras.callbacks.Callback):  # type: ignore[misc]
    """The one callback that Keras's loop sees. Building it is collective."""

    def __init__(self, replica: Replica, callbacks: Any, verbose: Any) -> None:
        super().__init__()
        self._replica, self._verbose = replica, verbose
        self._players: list[_Player] = []
        self._own_logs: dict[str, dict[str, Any]] = {}

        def enrol() -> set[str]:
            self._players = _players(callbacks, verbose)
            return {player.kind for player in self._players}

        kinds = together(replica.group, enrol)
        self._taken = {x for rank, own in kinds.items() if rank < replica.group.rank for x in own}
        self._players = [p for p in self._players if p.runs_everywhere or p.kind not in self._taken]
        self._wants_own_logs = any(player.gets_own_logs for player in self._players)

    def set_params(self, params: dict[str, Any]) -> None:
        def introduce() -> None:
            for callback, *_ in self._players:
                callback.set_model(self._replica.model)
                callback.set_params(params | {"verbose": self._verbose})
                if isinstance(callback, keras.callbacks.BackupAndRestore):
                    _saving.make_backups_atomic(callback)

        together(self._replica.group, introduce)

    def _logs_for(self, player: _Player, hook: str, logs: dict[str, Any]) -> dict[str, Any]:
        if not player.gets_own_logs:
            return logs
        own = self._own_logs.get("test" if "test" in hook else "train", {})
        if hook in ("on_epoch_end", "on_train_end"):
            own = own | {f"val_{name}": x for name, x in self._own_logs.get("test", {}).items()}
        return {name: own.get(name, value) for name, value in logs.items()}

    def _play(self, hook: str, numbers: list[int], logs: dict[str, Any]) -> None:
        for player in self._players:
            method, given = getattr(player.callback, hook), self._logs_for(player, hook, logs)
            is_echo = player.kind in self._taken and hasattr(keras.callbacks, player.kind)
            is_silenced = is_echo and not isinstance(player.callback, _WRITERS)
            with _silence() if is_silenced else contextlib.nullcontext():
                method(*numbers, logs=given) if "batch" in hook else method(*numbers, given)

    def _perform(self, hook: str, *arguments: Any, logs: Any = None) -> None:
        replica, model = self._replica, self._replica.model
        *numbers, logs = (*arguments, logs) if "batch" in hook else arguments
        flag = _STOP_FLAGS.get(hook.split("_")[1], "stop_training")
        if self._wants_own_logs and hook.endswith("batch_end"):
            self._own_logs[hook.split("_")[1]] = replica.own_logs()

        def act() -> _News | None:
            assigned: set[int] = set()
            with (
                _hooks.setting(_hooks.listener, lambda variable: assigned.add(id(variable))),
                _saving.atomic_saves(model),
            ):
                self._play(hook, numbers, logs)
            news = _News(
                getattr(model, flag, False),
                replica.state.keys_of(assigned),
                _private.resumed_epoch(model) if hook == "on_train_begin" else None,
                logs if hook == "on_epoch_end" else None,
            )
            return news if any(news) else None

        if news := replica.together(act):
            self._heed(news, flag, logs)
        if hook in _BEGINNINGS:
            replica.align_soon()
            replica.own_metrics = {} if self._wants_own_logs else None
        elif hook == "on_train_end":
            replica.state.align_weights()
            replica.state.align_optimizers()

    def _heed(self, news: dict[int, _News], flag: str, logs: dict[str, Any]) -> None:
        model = self._replica.model
        if assigned := {rank: each.assigned for rank, each in news.items() if each.assigned}:
            self._replica.state.spread(assigned)
        for each in reversed(news.values()):  # so that the first rank has the last word
            if each.stops:
                setattr(model, flag, True)
            if each.resumed_epoch:
                _private.resume_at(model, each.resumed_epoch)
            logs.update(each.epoch_logs or {})


for _hook in vars(keras.callbacks.Callback):
    if _hook.startswith(("on_train_", "on_epoch_", "on_test_", "on_predict_")):
        setattr(CallbackSync, _hook, functools.partialmethod(CallbackSync._perform, _hook))
