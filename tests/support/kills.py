"""Real kills, at a chosen step."""

import itertools
import os
import sys
import traceback

_STEPS = {"os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.symlink", "os.link", "os.chmod", "fcntl.flock"}
_KILLED = 9


def killed_at(step, work):
    """Run `work` in a child that dies just before its `step`-th change to the file system. False if it finished."""
    if child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status in (0, _KILLED)
        return status == _KILLED
    steps = itertools.count()

    def count(event, arguments):
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if (is_write or event in _STEPS) and next(steps) == step:
            os._exit(_KILLED)

    try:
        sys.modules["torch"].set_num_threads(1)  # OpenMP's threads do not survive a fork
        sys.addaudithook(count)
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
