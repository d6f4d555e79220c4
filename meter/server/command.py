"""Running a command as if nothing stood between it and the terminal, or whoever signals it."""

import contextlib
import queue
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence

PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
CHORE_SECONDS = 1


def run_to_end(command: Sequence[str], environment: Mapping[str, str], chore: Callable[[], None]) -> int:
    """Returns the exit code as a shell gives it. From here on, no signal in `PASSED_ON` ends this process."""
    caught: queue.SimpleQueue[int] = queue.SimpleQueue()
    for number in (*PASSED_ON, signal.SIGCHLD):
        # What was ignored, as under nohup, stays so for the command.
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: caught.put(number))
    witness = _new_witness()
    try:
        # Descriptors that were handed to meter, as by make or `<(...)`, are meant for the command.
        process = subprocess.Popen(command, env=environment, close_fds=False)
        while process.poll() is None:
            with contextlib.suppress(queue.Empty):
                if (received := caught.get(timeout=CHORE_SECONDS)) != signal.SIGCHLD:
                    if not _was_signalled(witness):
                        process.send_signal(received)
                    witness = _new_witness()
                continue
            chore()
    finally:
        witness.communicate(b"\n")
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


def _new_witness() -> subprocess.Popen[bytes]:
    """A bystander in the process group.

    Ctrl-C goes to the whole group, and passing it on would make it two; `kill PID` comes here alone, and must
    be passed on. A signal does not say which it was, but only the first kind ends the bystander.
    """
    script = "ulimit -c 0; exec head -n 1"
    return subprocess.Popen(script, shell=True, env={}, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)


def _was_signalled(witness: subprocess.Popen[bytes]) -> bool:
    witness.communicate(b"\n")
    return witness.returncode < 0
