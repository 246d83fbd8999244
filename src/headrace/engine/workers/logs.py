"""Brings what a worker process logs to the handlers that the user's program has set up, as lines of JSON."""

import contextlib
import json
import logging
import socket
import sys
import threading
import warnings
from typing import Any

from headrace.engine.code import is_library_module

Setup = dict[str, Any]


def setup_to_share() -> Setup | None:
    """Return the levels of the root and of the user's own loggers, or None if these have no handlers."""
    loggers = {"": logging.getLogger()} | {
        name: logger
        for name, logger in list(logging.root.manager.loggerDict.items())
        if isinstance(logger, logging.Logger) and not is_library_module(sys.modules.get(name.partition(".")[0]))
    }
    handled = [name for name, each in loggers.items() if set(map(type, each.handlers)) - {logging.NullHandler}]
    if not handled:
        return None
    return {
        "handled": handled,
        "levels": {name: each.level for name, each in loggers.items() if each.level or not name},
        "ends": [name for name, each in loggers.items() if not each.propagate],
        "warnings": getattr(warnings.showwarning, "__module__", None) == "logging",
    }


class Listener:
    """Receives one worker's log records in the driver."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        connection.setblocking(True)
        self._thread = threading.Thread(target=self._listen, name="headrace-logs", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop listening, once the worker has ended. What it had sent is still handled."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_RD)
        self._thread.join(2)

    def _listen(self) -> None:
        with self._connection, self._connection.makefile("rb") as lines:
            for line in lines:
                with contextlib.suppress(Exception):  # Cut short by a death, or refused by a filter's own error.
                    name, fields = json.loads(line)
                    record = logging.makeLogRecord(fields)
                    for handler in logging.getLogger(name).handlers if _is_wanted(record) else ():
                        if record.levelno >= handler.level:
                            handler.handle(record)


def _is_wanted(record: logging.LogRecord) -> bool:
    """Return whether a record should be handled. Only this process knows the levels that it gave to libraries."""
    # No logger is made here: a library may give its own a special class, when it is imported.
    name, known = record.name, logging.root.manager.loggerDict
    while name and not isinstance(known.get(name), logging.Logger):
        name = name.rpartition(".")[0]
    return logging.getLogger(name).isEnabledFor(record.levelno)


class LogSender:
    """Sends a worker's log records to the driver. A worker has one at most."""

    present: "LogSender | None" = None

    def __init__(self, descriptor: int, setup: Setup) -> None:
        self._connection, self._setup = socket.socket(fileno=descriptor), setup
        self._connection.setblocking(True)
        self._lock = threading.RLock()

    def take_over(self) -> None:
        """Replace the handlers. Call it before and after the user's modules are imported, as they may add some."""
        for name in self._setup["handled"]:
            logging.getLogger(name).handlers = [_Sending(self, name)]
        for name, level in self._setup["levels"].items():
            logging.getLogger(name).setLevel(level)
        for name in self._setup["ends"]:
            logging.getLogger(name).propagate = False
        if self._setup["warnings"]:
            logging.captureWarnings(True)

    def tell(self, name: str, record: logging.LogRecord) -> None:
        fields = {**vars(record), "msg": record.getMessage(), "args": None, "exc_info": None}
        line = json.dumps([name, fields], default=_number_or_text, skipkeys=True).encode() + b"\n"
        with self._lock:
            self._connection.sendall(line)


class _Sending(logging.Handler):
    """Stands for the handlers of one of the driver's loggers."""

    def __init__(self, teller: LogSender, logger: str) -> None:
        super().__init__()
        self._teller, self._logger = teller, logger

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # Which leaves any traceback on it as text.
            self._teller.tell(self._logger, record)
        except Exception:
            self.handleError(record)


def _number_or_text(value: Any) -> Any:
    number = value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else None
    return number if isinstance(number, (int, float)) else str(value)
