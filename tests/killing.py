"""Running a command in a process that is killed, from a server that has already imported everything."""

import multiprocessing
import os
import signal
import sys
import time
from itertools import count

import torch

from qtempfusion.cli import main
from qtempfusion.training import journal

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["qtempfusion.reporting.page", "qtempfusion.deploying.export", "torch._dynamo"])
_CHANGES = "os.rename", "os.remove", "os.mkdir"


def _run(arguments, folder, fatal_change, changes):
    os.chdir(folder)
    torch.set_num_threads(1)
    journal._SAVE_EVERY_SECONDS, numbers = 0, count(1)

    def watch(event, details):
        writes = event in _CHANGES or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
        if (
            writes
            and isinstance(details[0], str | os.PathLike)
            and os.path.realpath(details[0]).startswith(str(folder))
        ):
            changes.value = next(numbers)
            if changes.value == fatal_change:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    sys.argv[1:] = map(str, arguments)
    main()


def run(arguments, folder, *, seconds=None, change=None):
    """Kills it after `seconds`, or at its `change`th change in `folder`. Returns its exit code, time and changes."""
    changes = _CONTEXT.RawValue("i")
    process = _CONTEXT.Process(target=_run, args=(arguments, folder.resolve(), change, changes))
    process.start()
    start = time.monotonic()
    process.join(seconds)
    process.kill()
    process.join()
    return process.exitcode, time.monotonic() - start, changes.value
