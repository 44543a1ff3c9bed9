"""The `ablate` command."""

import gc
import io
import os
import signal
import sys

from ablate.errors import InputError, LauncherError
from ablate.terminal import tell

RUN_FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


def main() -> None:
    gc.set_threshold(100_000)  # At the default of 700, garbage collection takes a quarter of the import time.
    from ablate.cli.commands import app
    from ablate.processes import QUIET_LIBRARIES

    os.environ.update({**QUIET_LIBRARIES, **os.environ})
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Escape characters that the terminal cannot encode.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="ablate")
    except InputError as error:
        tell(f"error: {error}")
        sys.exit(BAD_INPUT)
    except (LauncherError, OSError) as error:
        tell(f"error: {error}")
        sys.exit(RUN_FAILED)
    except Exception as error:
        from ablate.users_code import place_of

        if not (place := place_of(error)):
            raise
        tell(f"error: your code raised {type(error).__name__}: {error}{place}")
        sys.exit(BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
