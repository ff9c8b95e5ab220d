"""Starts a Python command by forking a server that has already imported torch, torchtune and transformers.

Those imports take most of a toy run's time. The server never imports tt_ext, so each command still starts it
from scratch, in a process with its own arguments, environment, signals and exit status. A launcher that
is started in this way forks its ranks too.
"""

import atexit
import gc
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from unittest import mock

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "torch.distributed.run",
        "torchtune._cli.tune",
        "transformers.modeling_utils",
        "transformers.models.auto.modeling_auto",
        "transformers.models.auto.tokenization_auto",
        "transformers.models.llama.modeling_llama",
        "transformers.generation.utils",
        "httpx",
        "matplotlib.figure",
        "matplotlib.backends.backend_agg",
        "matplotlib.backends.backend_svg",
        "pydantic.type_adapter",
    ]
)


class ForkedProcess:
    """The part of `subprocess.Popen` that the tests use, with stderr joined to stdout."""

    def __init__(self, command, cwd, environment, is_rank=False):
        self.args, context, output = command, multiprocessing.get_context("fork"), None
        if not is_rank:  # A rank is its launcher's child, and writes where the launcher does.
            self.stdout = tempfile.NamedTemporaryFile("r", errors="replace")  # noqa: SIM115  Closed on exit.
            context, output = _CONTEXT, self.stdout.name
        arguments = (list(command[1:]), cwd or os.curdir, environment, output)
        self._process = context.Process(target=_run_python, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait()
        self.stdout.close()

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def communicate(self, timeout=None):
        self.wait(timeout)
        return self.stdout.read(), None

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def kill(self):
        self._process.kill()


def _fork_rank(_handler, command, environment):
    """In place of the launcher's `Popen`. The launcher still watches, signals and restarts its ranks itself."""
    return ForkedProcess(command, None, environment, is_rank=True)


def _run_python(arguments, cwd, environment, output):
    """Does what `python [-u] -m MODULE ARGUMENTS` or `python [-u] SCRIPT ARGUMENTS` does."""
    gc.freeze()  # A collection would otherwise touch, and so copy, all of the server's memory.
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # The server has changed the default to itself.
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):  # The launcher's own handlers.
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    if output:
        descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
        for stream in (sys.stdout, sys.stderr):
            os.dup2(descriptor, stream.fileno())
    if arguments[0] == "-u":
        arguments = arguments[1:]
        sys.stdout.reconfigure(write_through=True, line_buffering=True)
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    sys.argv = arguments[1:] if arguments[0] == "-m" else arguments
    atexit._clear()
    try:
        with mock.patch("torch.distributed.elastic.multiprocessing.api.SubprocessHandler._popen", _fork_rank):
            if arguments[0] != "-m":
                runpy.run_path(sys.argv[0], run_name="__main__")
            elif sys.argv[0] in sys.modules:
                sys.modules[sys.argv[0]].main()
            else:
                runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()  # multiprocessing would leave them out.
