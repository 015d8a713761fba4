"""Real `torch.distributed` ranks: forks of this process, joined by gloo on the loopback interface."""

import contextlib
import os
import pickle
import shutil
import signal
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, NoReturn
from unittest import mock

import torch
from torch import distributed as dist

from attnspec.core.errors import Rejected, Undecided, Violation
from attnspec.core.trial import Monitor, monitor

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
SECONDS_TO_START = 60.0
# A rank that dies makes its peers raise, and their word may arrive before its own end is seen.
SECONDS_OF_GRACE = 0.25
# torch 2.6 frees a group with the interpreter lock held, and waits for a thread that may still need that
# lock to let go of a tensor. So a group is freed only after several later ones have come and gone.
RETIRED: deque[object] = deque(maxlen=8)


class Deadlock(Violation):
    """Some rank did not answer in time."""


@contextlib.contextmanager
def member(store: Any, rank: int, size: int, timeout: float) -> Iterator[None]:
    """Be a rank of the default group. Gloo is more patient than the audit, so a deadlock is no raise."""
    patience, excepthook = timedelta(seconds=2 * timeout + SECONDS_TO_START), sys.excepthook
    with mock.patch.dict(os.environ, LOOPBACK):
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=patience)
        try:
            yield
        finally:
            dist.destroy_process_group()
            sys.excepthook = excepthook  # torch wraps it on every start


@contextlib.contextmanager
def alone(timeout: float) -> Iterator[None]:
    """Be the only rank, in this process."""
    with member(dist.HashStore(), 0, 1, timeout):  # type: ignore[attr-defined]
        RETIRED.append(dist.group.WORLD)
        yield


class Group:
    """Each rank answers its request with `serve(rank, request)`. Any mishap stops them all."""

    def __init__(self, size: int, timeout: float, serve: Callable[[int, Any], Any]) -> None:
        self.size, self.timeout, self.parent = size, timeout, os.getpid()
        self.folder = tempfile.mkdtemp(prefix="attnspec-ranks-")
        self.pipes: list[Connection] = []
        self.pids: dict[int, int] = {}
        self.stop = weakref.finalize(self, stop, self.parent, self.pids, self.pipes, self.folder)
        try:
            for rank in range(size):
                ours, theirs = Pipe()
                self.pipes.append(ours)
                if not (pid := os.fork()):
                    self.live(rank, theirs, serve)
                self.pids[rank] = pid
                theirs.close()
            self.answers(SECONDS_TO_START)
        except (OSError, Violation) as error:
            self.stop()
            raise Undecided(f"{size} gloo ranks could not start on this machine: {error}") from None

    def live(self, rank: int, pipe: Connection, serve: Callable[[int, Any], Any]) -> NoReturn:
        """The whole life of a rank, which must never return into its parent's code."""
        try:
            threading.Thread(target=self.follow_parent, daemon=True).start()
            monitor.set(Monitor())  # the parent keeps the time
            torch.set_num_threads(1)
            store = dist.FileStore(f"{self.folder}/store", self.size)  # type: ignore[attr-defined]
            with member(store, rank, self.size, self.timeout):
                answer = None
                while True:
                    pipe.send_bytes(pickle.dumps(answer))  # `send` would move tensors to shared memory
                    try:
                        answer = serve(rank, pickle.loads(pipe.recv_bytes()))
                    except Rejected as error:
                        answer = type(error)(
                            replace(error.reason, text=f"{error.reason.text}, on rank {rank}")
                        )
                    except Violation as error:
                        answer = type(error)(f"on rank {rank} {error}")
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)

    def follow_parent(self) -> None:
        """End with the parent, however it ends, and even from inside a collective."""
        while os.getppid() == self.parent:
            time.sleep(SECONDS_OF_GRACE)
        shutil.rmtree(self.folder, ignore_errors=True)
        os._exit(1)

    def ask(self, requests: Sequence[Any]) -> list[Any]:
        try:
            for pipe, request in zip(self.pipes, requests, strict=True):
                with contextlib.suppress(ConnectionError):  # a dead rank is reported below
                    pipe.send_bytes(pickle.dumps(request))
            return self.answers(self.timeout)
        except BaseException:
            self.stop()  # messages may still be in flight
            raise

    def answers(self, seconds: float) -> list[Any]:
        waiting, deadline = list(self.pipes), time.monotonic() + seconds
        found: dict[int, Any] = {}
        while waiting and (ready := wait(waiting, deadline - time.monotonic())):
            rank = min(self.pipes.index(pipe) for pipe in waiting if pipe in ready)
            waiting.remove(self.pipes[rank])
            try:
                found[rank] = pickle.loads(self.pipes[rank].recv_bytes())
            except (EOFError, ConnectionError):
                code = end(self.pids.pop(rank))
                how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
                raise Violation(f"rank {rank} crashed ({how})", diagnosis="a rank crashes") from None
            if isinstance(found[rank], Exception):
                deadline = min(deadline, time.monotonic() + SECONDS_OF_GRACE)
        answers = [found[rank] for rank in sorted(found)]
        if raised := [answer for answer in answers if isinstance(answer, Exception)]:
            raise raised[0]
        if late := [rank for rank in range(self.size) if rank not in found]:
            raise Deadlock(f"ranks {late} did not return within {seconds:g} s", diagnosis="the ranks hang")
        return answers


def end(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def stop(parent: int, pids: dict[int, int], pipes: list[Connection], folder: str) -> None:
    if os.getpid() == parent:  # later forks inherit this finaliser
        for pid in pids.values():
            end(pid)
        for pipe in pipes:
            pipe.close()
        shutil.rmtree(folder, ignore_errors=True)
