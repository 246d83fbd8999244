"""Gives a file that is about to replace another that one's permissions."""

import contextlib
import os
import stat

_ACL = "system.posix_acl_access"


def inherit_permissions(new: str | os.PathLike[str], old: str | os.PathLike[str]) -> None:
    """Give `new` the mode, owners and access list of `old`, if that exists. Within folders, do so name by name."""
    try:
        ours, theirs = os.lstat(new), os.stat(old)
    except (FileNotFoundError, NotADirectoryError):
        return
    if stat.S_IFMT(ours.st_mode) != stat.S_IFMT(theirs.st_mode):
        return
    if stat.S_ISDIR(ours.st_mode):
        for name in os.listdir(new):
            inherit_permissions(os.path.join(new, name), os.path.join(old, name))
    elif ours.st_nlink > 1:  # It is also some other file, such as an input.
        return
    mode = stat.S_IMODE(theirs.st_mode)
    if ours.st_uid != theirs.st_uid:
        with contextlib.suppress(OSError):  # Only root may give a file away.
            os.chown(new, theirs.st_uid, -1)
    if ours.st_gid != theirs.st_gid:
        try:
            os.chown(new, -1, theirs.st_gid)
        except OSError:  # Our own group then gets no more than everybody had.
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if hasattr(os, "getxattr"):
        with contextlib.suppress(OSError):  # Most files have no access list.
            os.setxattr(new, _ACL, os.getxattr(old, _ACL))
    if mode != stat.S_IMODE(os.lstat(new).st_mode):
        with contextlib.suppress(PermissionError):  # Some file systems have one mode for all their files.
            os.chmod(new, mode)


def hide_like(folder: os.PathLike[str], old: os.PathLike[str]) -> None:
    """Close a folder to the group, or to others, where they cannot read `old`."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        theirs, ours = os.stat(old).st_mode, stat.S_IMODE(os.stat(folder).st_mode)
        closed = stat.S_IRWXG * (not theirs & stat.S_IRGRP) | stat.S_IRWXO * (not theirs & stat.S_IROTH)
        if ours & closed:
            os.chmod(folder, ours & ~closed)
