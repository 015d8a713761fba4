"""Lets the command end in one way, whichever signal asks it to."""

import contextlib
import signal
import threading
from collections.abc import Iterator

ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def ending_like_ctrl_c() -> Iterator[None]:
    """The first signal raises `KeyboardInterrupt`. Shells send more, which must not stop the cleaning up."""
    interrupted = False

    def interrupt(*_: object) -> None:
        nonlocal interrupted
        if not interrupted:
            interrupted = True
            raise KeyboardInterrupt

    with contextlib.ExitStack() as stack:
        for ending in ENDINGS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
                stack.callback(signal.signal, ending, signal.signal(ending, interrupt))
        yield
