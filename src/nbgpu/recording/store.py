"""The cache of recordings."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_PATTERN = "[0-9]" * 8 + "-" + "[0-9]" * 6 + "-" + "[0-9a-f]" * 6 + ".nbgpu"


def folder() -> Path:
    if home := os.environ.get("NBGPU_HOME"):
        base = home
    elif sys.platform == "win32":
        base = os.path.join(os.environ.get("LOCALAPPDATA", "~"), "nbgpu")
    elif sys.platform == "darwin":
        base = "~/Library/Caches/nbgpu"
    else:
        base = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nbgpu")
    return Path(os.path.abspath(os.path.expanduser(base)), "runs")


def new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(3).hex()}"


def path_of(run_id: str) -> Path:
    return folder() / f"{run_id}.nbgpu"


def files(where: Path) -> list[Path]:
    """The cache's own files. One that a user saved there has another name."""
    try:
        return sorted(where.glob(_PATTERN))
    except OSError:
        return []


def create(path: Path) -> int:
    """A new recording that only its owner can read, since it holds source code. It is locked while it is open."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0), 0o600)
    if sys.platform != "win32":
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(file, fcntl.LOCK_EX)
    return file


def is_being_written(path: Path) -> bool:
    try:
        if sys.platform == "win32":
            path.rename(path)  # refused while another process has it open
        else:
            with path.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, PermissionError if sys.platform == "win32" else BlockingIOError)
    return False
