"""Starts a Python command by forking a server that has already imported torch and torchtune.

Those imports take most of a toy run's time. The server never imports tt_ext, so each command still starts it
from scratch, in a process with its own arguments, environment, signals and exit status.
"""

import gc
import importlib.util
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["torch.distributed.run", "torchtune._cli.tune", "transformers.models.auto.tokenization_auto"]
)


class ForkedProcess:
    """The part of `subprocess.Popen` that the tests use, with stderr joined to stdout."""

    def __init__(self, command, cwd, environment):
        self.args = command
        self.stdout = tempfile.NamedTemporaryFile("r", errors="replace")  # noqa: SIM115  Closed on exit.
        arguments = (command[1:], cwd or os.curdir, environment, self.stdout.name)
        self._process = _CONTEXT.Process(target=_run_python, args=arguments)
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


def _run_python(arguments, cwd, environment, output):
    """Does what `python -m MODULE ARGUMENTS` does."""
    gc.freeze()  # A collection would otherwise touch, and so copy, all of the server's memory.
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # The server has changed the default to itself.
    descriptor = os.open(output, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    _, module, *rest = arguments
    sys.argv = [module, *(_with_forked_ranks(rest) if module == "torch.distributed.run" else rest)]
    if module in sys.modules:
        sys.modules[module].main()
    else:
        runpy.run_module(module, run_name="__main__", alter_sys=True)


def _with_forked_ranks(arguments):
    """torchrun forks its ranks only if they run a script, so a module is replaced by its file."""
    if "-m" in arguments:
        at = arguments.index("-m")
        arguments[at : at + 2] = [importlib.util.find_spec(arguments[at + 1]).origin]
    return ["--start-method=fork", "--run-path", *arguments]
