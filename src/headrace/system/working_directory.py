"""Gives one thread a working directory of its own, where the system can."""

import os

from headrace.system import libc

_CLONE_FS = 0x200


def work_in(folder: str) -> bool:
    """For the rest of this thread's life, and for the threads and processes that it starts. False if it cannot."""
    try:
        if os.path.samefile(folder, os.curdir):
            return True
        if not libc.LINUX or libc.LINUX.unshare(_CLONE_FS):
            return False
        os.chdir(folder)
    except OSError:
        return False
    return True
