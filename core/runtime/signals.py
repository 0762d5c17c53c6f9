"""Turns Ctrl-C and SIGTERM into a request to stop, which the trainer answers between steps."""

import signal
import threading
from contextlib import ExitStack
from typing import Self


class StopRequest(ExitStack):
    """A context manager that records the first signal. A second Ctrl-C interrupts at once."""

    signal = 0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    previous = signal.signal(number, self._record)
                    self.callback(signal.signal, number, previous)
        return self

    def _record(self, number: int, frame: object) -> None:
        if self.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number
