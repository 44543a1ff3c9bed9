"""Start helper processes that share this process's import path and never outlive it."""

import ctypes
import gc
import importlib
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import IO, Any

QUIET_LIBRARIES = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "TOKENIZERS_PARALLELISM": "false",
}
PR_SET_PDEATHSIG = 1


def start_module(
    module: str, *arguments: str, stderr: IO[Any] | None = None, pass_fds: Sequence[int] = ()
) -> "subprocess.Popen[bytes]":
    """Run `module.main` in a new process, with unbuffered pipes for stdin and stdout.

    The terminal's Ctrl-C does not reach the process.
    """
    environment = {**QUIET_LIBRARIES, **os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return subprocess.Popen(
        # -P: a file in the user's folder must not shadow a library.
        [sys.executable, "-P", "-m", "ablate.processes", module, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        env=environment,
        bufsize=0,
        pass_fds=pass_fds,
        start_new_session=True,
    )


def claim_stdout() -> IO[str]:
    """Reserve stdout for replies to the parent process, and redirect whatever libraries print to stderr."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    return replies


def stop(process: "subprocess.Popen[bytes]", timeout: float = 0) -> int:
    """Ask the process to exit by closing its stdin, and kill it if it is still running after `timeout` seconds."""
    assert process.stdin
    assert process.stdout
    process.stdin.close()
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        process.kill()
        return process.wait()
    finally:
        process.stdout.close()


def die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def fork(work: Callable[[], object]) -> int:
    """Run `work` in a child process and return the child's pid.

    The child dies with this process, and exits with status 1 if `work` raises.
    """
    parent = os.getpid()
    if pid := os.fork():
        return pid
    status = 1
    try:
        die_with_parent()
        if os.getppid() == parent:
            work()
            status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def describe_exit(exit_code: int) -> str:
    if exit_code >= 0:
        return f"ended with status {exit_code}"
    hint = ", possibly because it ran out of memory" if exit_code == -signal.SIGKILL else ""
    return f"was ended by signal {-exit_code} ({signal.strsignal(-exit_code)}){hint}"


def _run_module(module: str, *arguments: str) -> None:
    gc.disable()  # Importing torch or MLflow creates little garbage, but collection takes a quarter of the import time.
    # transformers would import scikit-learn, pandas and SciPy for a feature that is not used here: a fifth of start-up.
    sys.modules["sklearn"] = None  # type: ignore[assignment]
    main = importlib.import_module(module).main
    del sys.modules["sklearn"]  # Users' code may still import it.
    gc.freeze()
    gc.enable()
    main(*arguments)


if __name__ == "__main__":
    _run_module(*sys.argv[1:])
