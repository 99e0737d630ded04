"""Real kills at a chosen step, and two processes whose steps take turns in a chosen order."""

import itertools
import os
import sys
import time
import traceback

_STEPS = {
    "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.symlink", "os.link", "os.chmod", "os.utime", "fcntl.flock",
}  # fmt: skip
KILLED, REFUSED = 9, 3


def killed_at(step, work):
    """Run `work` in a child that dies just before its `step`-th change to the file system. False if it finished."""
    return _wait_for(_start(work, step)) == KILLED


def before_renaming_to(name, action):
    """Have this process, a child, call `action` before each rename to `name`, such as a state of the journal."""
    sys.addaudithook(lambda event, paths: event == "os.rename" and os.path.basename(paths[1]) == name and action())


def interleaved(works, kills, random, refusals=()):
    """Run each of `works` in a child, killed at its step in `kills`, if any. Returns their exit codes.

    Only one runs at a time, and `random` says for how many steps. One that raises one of `refusals` is `REFUSED`.
    """
    children = []
    for work, kill in zip(works, kills, strict=True):
        (asked, ask), (allowed, allow) = os.pipe(), os.pipe()

        def pause(ask=ask, allowed=allowed):
            os.write(ask, b"?")
            os.read(allowed, 1)

        children.append((_start(work, kill, pause, refusals), asked, allow))
        os.close(ask), os.close(allowed)
    running = [child for child in children if os.read(child[1], 1)]
    while running:
        _, asked, allow = child = random.choice(running)
        for _ in range(random.choice([1, 1, 3, 10, 30])):
            os.write(allow, b"!")
            if not os.read(asked, 1):
                running.remove(child)
                break
    for _, asked, allow in children:
        os.close(asked), os.close(allow)
    return [_wait_for(pid) for pid, _, _ in children]


def _wait_for(child):
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, KILLED, REFUSED)
    return status


def _start(work, kill, pause=None, refusals=()):
    if child := os.fork():
        return child
    steps = itertools.count()

    def count(event, arguments):
        if event in _STEPS or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
            if next(steps) == kill:
                os._exit(KILLED)
            if pause:
                pause()

    try:
        sys.modules["torch"].set_num_threads(1)  # OpenMP's threads do not survive a fork
        if pause:
            time.sleep = lambda seconds: pause()  # waiting for a lock lets the other one run
            pause()
        sys.addaudithook(count)
        work()
    except refusals:
        os._exit(REFUSED)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
