"""Runs a test's function as the ranks of a job, each in a process of its own."""

import contextlib
import inspect
import os
import select
import socket
import subprocess
import sys
import uuid
from pathlib import Path

PATIENCE = 120


@contextlib.contextmanager
def started(function, size, *arguments, only=None, **variables):
    """Starts `function(rank, *arguments)` for each rank, or for those in `only`."""
    module = Path(inspect.getfile(function))
    job = {"WORLD_SIZE": str(size), "COC_JOB_ID": uuid.uuid4().hex, "PYTHONPATH": str(module.parent)}
    processes = []
    try:
        for rank in range(size) if only is None else only:
            code = f"import {module.stem}; {module.stem}.{function.__name__}({rank}, *{arguments!r})"
            environment = {**os.environ, **job, "RANK": str(rank), **variables}
            pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
            processes.append(
                subprocess.Popen([sys.executable, "-uc", code], env=environment, text=True, **pipes)
            )
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def await_line(process):
    assert select.select([process.stdout], [], [], PATIENCE)[0], "the rank says nothing"
    assert process.stdout.readline(), process.stderr.read()


def finish(*processes):
    """Checks that all of them succeed, with nothing on stderr."""
    errors = [process.communicate(timeout=PATIENCE)[1] for process in processes]
    assert not any(errors), "\n".join(errors)
    assert [process.returncode for process in processes] == [0] * len(processes)


def run(function, size, *arguments, **variables):
    with started(function, size, *arguments, **variables) as processes:
        finish(*processes)


def torchrun(job, size, *arguments):
    """Runs a script under torchrun, checks that it succeeds, and returns what its ranks printed."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}", *address]
    # On SIGTERM torchrun ends its ranks, which it cannot if it is killed.
    command = ["timeout", "900", *launcher, Path(__file__).parent / job, *arguments]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    ran = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout
