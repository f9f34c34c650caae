import glob
import os
import shutil
import socket
import sysconfig

import pytest

IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
_PACKAGES = {"nginx": "nginx-light", "initdb": "postgresql", "postgres": "postgresql"}


def find(program):
    folders = [os.environ.get("PATH", ""), "/usr/sbin", *glob.glob("/usr/lib/postgresql/*/bin")]
    return shutil.which(program, path=os.pathsep.join(folders))


def require(program):
    """The path of a program. Without it the test is skipped, unless `.ci/run` has promised it."""
    path = find(program)
    if path is None:
        reason = f"{program} is not installed (Debian: apt-get install {_PACKAGES.get(program, program)})"
        (pytest.fail if os.environ.get("TASKQUEUE_NO_SKIPS") else pytest.skip)(reason)
    return path


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
