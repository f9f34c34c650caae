"""Running a program of a user's in a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
_PRELUDE = "import asyncio, os, signal, sys, threading, time\nfrom taskqueue import *\n"


def run_python(*args, timeout=60):
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}
    return subprocess.run(
        [sys.executable, *args], capture_output=True, text=True, timeout=timeout, env=environment
    )


def run_script(source):
    # A background job of a shell starts with Ctrl-C ignored.
    hear_ctrl_c = "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    return run_python(
        "-W", "ignore::DeprecationWarning", "-c", _PRELUDE + hear_ctrl_c + textwrap.dedent(source)
    )


def output_of(source):
    """The words that a script prints. It must end well, and say nothing on stderr."""
    done = run_script(source)
    complaints = [line for line in done.stderr.splitlines() if "exit waits" not in line]  # On a busy machine.
    assert (done.returncode, complaints) == (0, []), done.stderr
    return done.stdout.split()
