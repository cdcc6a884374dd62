"""A folder of entries that several processes may share. Any trouble with it is a miss."""

import contextlib
import io
import logging
import os
import stat
import tempfile
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from regraft.cache.digests import digest_of

log = logging.getLogger("regraft.cache")

SWITCH = "REGRAFT_CACHE"
MOST_BYTES = 2**30
_SEAL_BYTES = 32

Entry = Mapping[str, bytes]
"""Some files, by name."""


@dataclass(frozen=True)
class Store:
    folder: Path

    @staticmethod
    def open() -> "Store | None":
        """The user's own, unless it is switched off or others could write to it."""
        if os.environ.get(SWITCH, "").lower() in ("0", "off", "false", "no"):
            return None
        try:
            home = Path(os.environ.get("XDG_CACHE_HOME", ""))
            folder = (home if home.is_absolute() else Path.home() / ".cache") / "regraft/compiled"
            folder.mkdir(0o700, parents=True, exist_ok=True)
            _require_private(folder.stat())
        except (OSError, RuntimeError) as error:
            log.info("The cache is not used: %s", error)
            return None
        return Store(folder)

    def read(self, key: str) -> Entry | None:
        try:
            with (self.folder / key).open("rb") as file:
                _require_private(os.fstat(file.fileno()))
                seal, content = file.read(_SEAL_BYTES), file.read()
        except OSError:
            return None
        if seal != digest_of(key, content).encode():
            log.info("The entry %s is damaged", key)
            return None
        with contextlib.suppress(OSError):
            os.utime(self.folder / key)  # The entries that were used longest ago go first.
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    def write(self, key: str, entry: Entry) -> None:
        """A reader sees the old entry or the whole new one."""
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, True, 1) as archive:
            for name, content in entry.items():
                archive.writestr(name, content)
        try:
            descriptor, draft = tempfile.mkstemp(dir=self.folder, prefix="draft-")
            try:
                with open(descriptor, "wb") as file:
                    file.write(digest_of(key, buffer.getvalue()).encode() + buffer.getvalue())
                os.replace(draft, self.folder / key)
            finally:
                Path(draft).unlink(missing_ok=True)
            self._trim()
        except OSError as error:
            log.info("The entry %s is not stored: %s", key, error)

    def _trim(self) -> None:
        files = []
        for path in self.folder.iterdir():
            with contextlib.suppress(OSError):  # Another process may be trimming too.
                files.append((path.stat().st_mtime_ns, path.stat().st_size, path))
        kept = 0
        for _, size, path in sorted(files, reverse=True):
            if (kept := kept + size) > MOST_BYTES:
                path.unlink(missing_ok=True)


def _require_private(status: os.stat_result) -> None:
    """Entries hold code that is run, and parts of the user's models."""
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError("another user could write to it")
