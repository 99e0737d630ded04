"""`ptwm-hf run`: becomes another program, so its streams, signals and exit code need no forwarding."""

import errno
import os
import signal
import subprocess
import sys
from typing import NoReturn

from ptwm_hf.errors import printable
from ptwm_hf.integrations.state import run_environment


def become(command: list[str], keep_compressed: bool, fused: bool) -> NoReturn:
    environment = run_environment(os.environ, keep_compressed, fused)
    try:
        if sys.platform == "win32":  # whose exec does not wait
            signal.signal(signal.SIGINT, lambda *_: None)  # the console sends it to the program too
            sys.exit(subprocess.call(command, env=environment))
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        if not command[0]:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        os.execvpe(command[0], command, environment)
    except OSError as error:
        print(printable(f"Error: cannot run {command[0]}: {error.strerror}"), file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)  # as shells do
