"""Where temporary files that may be large go."""

import os
import shutil
import tempfile
from pathlib import Path

from headrace.storage.local import file_system


def scratch_folder() -> Path:
    """Return the temporary folder, unless that is memory and another is not."""
    folders = [Path(tempfile.gettempdir()), *filter(lambda path: os.access(path, os.W_OK), [Path("/var/tmp")])]
    return next((each for each in folders if file_system(each) not in ("tmpfs", "ramfs")), folders[0])


def has_room(size: int) -> bool:
    return 2 * size <= shutil.disk_usage(scratch_folder()).free
