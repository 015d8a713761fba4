"""A worker as the system sees it: a group of processes and a folder, neither of which outlives the audit."""

import contextlib
import getpass
import os
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from attnspec.core.options import Options

# Collecting garbage while torch is imported finds none, and takes a tenth of the time.
START = "import gc; gc.disable(); from attnspec.run.worker import main; main()"
# Or glibc returns each large tensor to the system, and the next one pays for fresh pages.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # NumPy too: each worker has one core
ONE_THREAD |= {"OMP_WAIT_POLICY": "passive"}  # or threads that a subject adds spin, and it seems slow
# Unless one of these says otherwise, each JAX process takes 75% of the GPU at its first operation.
JAX_MEMORY = {"XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_MEM_FRACTION", "XLA_CLIENT_MEM_FRACTION"}
# Reads the id of each new group. Its input ends only if the parent dies without cleaning up. It is a
# process of its own because a worker that hangs in native code could not act.
KEEPER = """
trap '' HUP INT TERM
group=
while read -r line; do group=$line; done
[ -z "$group" ] || kill -s KILL -- "-$group"
command -p rm -rf -- "$1"
"""


def environment(options: Options, folder: Path) -> dict[str, str]:
    variables = KEEP_FREED_MEMORY | ONE_THREAD | os.environ
    variables.pop("PYTHONOPTIMIZE", None)  # laws fail by `assert`, and subjects refuse by it
    if JAX_MEMORY.isdisjoint(variables):
        variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if options.device == "cpu" and "world_size" in options.settings:
        variables["CUDA_VISIBLE_DEVICES"] = ""  # ranks are forked, which CUDA's threads do not survive
    # A killed worker cannot remove its temporary files, so they go into its folder. Compiled kernels
    # stay where torch keeps them, or every worker would compile afresh.
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        kernels = Path(tempfile.gettempdir(), f"torchinductor_{getpass.getuser()}")
        variables.setdefault("TORCHINDUCTOR_CACHE_DIR", str(kernels))
    return variables | {"TMPDIR": str(folder), "HYPOTHESIS_STORAGE_DIRECTORY": str(folder)}


class Home:
    """The folder of one worker and of those that take its place."""

    def __init__(self) -> None:
        self.temporary = tempfile.TemporaryDirectory(prefix="attnspec-", ignore_cleanup_errors=True)
        self.folder = Path(self.temporary.name)
        self.keeper = subprocess.Popen(
            ["/bin/sh", "-c", KEEPER, "attnspec-keeper", self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def keep(self, group: int | None) -> None:
        tell(self.keeper, str(group or ""))

    def close(self) -> None:
        self.temporary.cleanup()
        with self.keeper:
            self.keeper.kill()


def tell(process: subprocess.Popen[bytes], line: str) -> None:
    assert process.stdin is not None
    unsent = f"{line}\n".encode()
    with contextlib.suppress(BrokenPipeError):  # whoever waits for the answer learns how it died
        while unsent:
            unsent = unsent[process.stdin.write(unsent) :]


class Process:
    """One life of a worker."""

    def __init__(self, options: Options, home: Home, log: Path) -> None:
        self.home, self.unread, self.killed = home, b"", False
        with log.open("wb") as file:
            self.popen = subprocess.Popen(
                # -P: a user's own torch.py or random.py must not shadow what the worker imports.
                [sys.executable, "-P", "-c", START],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                bufsize=0,
                env=environment(options, home.folder),
                start_new_session=True,  # so that stopping it also stops what the subject started
            )
        home.keep(self.popen.pid)

    def read_line(self, seconds: float) -> bytes | None:
        """None if there is none yet. Raises `EOFError` if there will be none."""
        assert self.popen.stdout is not None
        waiting = select.poll()
        waiting.register(self.popen.stdout, select.POLLIN)
        while b"\n" not in self.unread:
            # A child of the subject may hold the pipe open, so the end of the pipe is not enough to go by.
            ended = self.popen.poll() is not None
            if waiting.poll(0 if ended else 1000 * seconds) and (data := self.popen.stdout.read(2**16)):
                self.unread += data
            elif ended:
                raise EOFError
            else:
                with contextlib.suppress(subprocess.TimeoutExpired):  # the pipe closes just before the exit
                    self.popen.wait(seconds if waiting.poll(0) else 0)
                return None
        line, _, self.unread = self.unread.partition(b"\n")
        return line

    def kill(self) -> None:
        """Any thread may call this. It acts once, since the system may give the group's id to another."""
        if not self.killed:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.popen.pid, signal.SIGKILL)
            self.killed = True

    def end(self) -> int:
        self.kill()
        self.home.keep(None)
        with self.popen:  # closes the pipes
            return self.popen.wait()
