"""A crash on a file system that cannot share a mapped file, as some network and container mounts cannot."""

import shutil
import subprocess
import sys

import pytest

from tests.support.scripts import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs LD_PRELOAD")

NO_SHARED_MMAP = """
#define _GNU_SOURCE
#include <errno.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static void *map(void *at, size_t size, int access, int flags, int file, off_t offset) {
    if (file >= 0 && flags & MAP_SHARED) {
        errno = ENODEV;
        return MAP_FAILED;
    }
    return (void *)syscall(SYS_mmap, at, size, access, flags, file, offset);
}
void *mmap(void *, size_t, int, int, int, off_t) __attribute__((alias("map")));
void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("map")));
"""
JOB = """
import mmap, os, sys
from taskqueue import TaskQueue

with open(sys.executable, "rb") as file:
    try:
        mmap.mmap(file.fileno(), 1, access=mmap.ACCESS_READ)
        sys.exit("the simulation has no effect")
    except OSError:
        pass

with TaskQueue(2) as queue:
    pairs = queue.stream(str, range(int(sys.argv[2])), journal=sys.argv[1], ordered=True)
    for number, task in pairs:
        assert task.result() == str(number)
        if sys.argv[3] == "crash" and number == 49:
            os._exit(9)
print(queue.stats().started)
"""


def test_it_resumes(tmp_path, monkeypatch):
    library = tmp_path / "no_mmap.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-o", library, "-"], input=NO_SHARED_MMAP.encode(), check=True
    )
    monkeypatch.setenv("LD_PRELOAD", str(library))
    path = str(tmp_path / "job.db")
    assert run_python("-c", JOB, path, "50", "crash").returncode == 9
    assert (tmp_path / "job.db-wal").exists()
    resumed = run_python("-c", JOB, path, "60", "finish")
    assert (resumed.stdout, resumed.stderr) == ("10\n", "")
