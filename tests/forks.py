"""The command line in processes of its own, which share one import of torch."""

import gc
import multiprocessing
import os
import signal
import sys
import tempfile
from pathlib import Path

from featviz.cli.settings import BUILDERS

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [*BUILDERS.values(), "featviz.cli.hydra_job", "sklearn.cluster", "torch._dynamo"]
)


class Fork:
    """Starts at once. It has the methods of `subprocess.Popen` that the tests use."""

    def __init__(self, folder, *arguments):
        handle, self._log = tempfile.mkstemp()
        os.close(handle)
        words = [str(x) for x in arguments]
        self._process = _context.Process(
            target=_run, args=(folder, words, self._log, {**os.environ})
        )
        self._process.start()

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def communicate(self, timeout):
        self._process.join(timeout)
        text = Path(self._log).read_text()
        os.remove(self._log)
        return text, None


def _run(folder, words, log, environment):
    from featviz.cli import main

    gc.freeze()  # or each collection would copy the pages that it shares with its parent
    os.chdir(folder)
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    with open(log, "w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    sys.argv = ["featviz", *words]
    main()
