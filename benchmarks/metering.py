"""Running a command in a fresh process, and measuring its time and its peak memory and disk."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import psutil
from huggingface_hub import constants

_SECONDS_BETWEEN_SAMPLES = 0.05
_SAMPLES_BETWEEN_SCANS = 10
"""Listing processes and files takes CPU time from the command, so it is done less often."""


@dataclass
class Usage:
    """What one run took. Sizes are peaks in bytes, and memory is summed over its processes."""

    seconds: float = 0
    status: int = 0
    anonymous: int = 0
    """With shared memory, which counts in each process that maps it."""
    resident: int = 0
    """With mapped files too."""
    disk: int = 0
    """Of the output and of temporary files."""
    cache: int = 0
    lines: list[str] = field(default_factory=list)
    """What it printed to standard error."""


def disk_bytes(folder: Path) -> int:
    """Add up the files below a folder, while another process may be changing them."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                status = Path(parent, name).lstat()
                sizes[status.st_ino] = status.st_size
    return sum(sizes.values())


def _unlinked_bytes(process: psutil.Process) -> int:
    """Add up its open files that have no name. Only Linux lists them."""
    sizes = {}
    with contextlib.suppress(OSError):  # it has just ended, or has closed one
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            if not (status := link.stat()).st_nlink:
                sizes[status.st_ino] = 512 * status.st_blocks
    return sum(sizes.values())


def _memory(process: psutil.Process) -> tuple[int, int]:
    """Return its anonymous and its resident bytes. Only Linux tells them apart."""
    try:
        if sys.platform != "linux":
            return (process.memory_info().rss,) * 2
        lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    except (OSError, psutil.Error):  # it has just ended
        return 0, 0
    sizes = {x.split(":")[0]: 1024 * int(x.split()[1]) for x in lines if x.startswith("Rss")}
    return sizes.get("RssAnon", 0) + sizes.get("RssShmem", 0), sum(sizes.values())


class _Meter:
    """Samples a running command."""

    def __init__(self, job: psutil.Popen, work: Path, cache: Path) -> None:
        self.job, self.work, self.cache = job, work, cache
        self.usage, self.start = Usage(), time.perf_counter()
        self._processes, self._latest, self._peak_since_line = [job], 0, 0

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self.start

    def copy_lines(self, log: IO[str]) -> None:
        """Log each line with its time, and the peak of anonymous memory since the last one."""
        for line in self.job.stderr:
            peak, self._peak_since_line = self._peak_since_line, self._latest
            self.usage.lines.append(line.rstrip())
            print(
                f"{self.elapsed:7.1f} s {peak / 1e9:5.2f} GB  {line}", end="", file=log, flush=True
            )

    def watch(self, most_seconds: float) -> None:
        usage, count = self.usage, 0
        while self.job.poll() is None and self.elapsed < most_seconds:
            if count % _SAMPLES_BETWEEN_SCANS == 0:
                self.scan()
            anonymous, resident = map(sum, zip(*map(_memory, self._processes), strict=True))
            self._latest, self._peak_since_line = anonymous, max(self._peak_since_line, anonymous)
            usage.anonymous = max(usage.anonymous, anonymous)
            usage.resident = max(usage.resident, resident)
            count += 1
            time.sleep(_SECONDS_BETWEEN_SAMPLES)

    def scan(self) -> None:
        with contextlib.suppress(psutil.Error):
            self._processes = [self.job, *self.job.children(recursive=True)]
        self.usage.disk = max(self.usage.disk, disk_bytes(self.work) + _unlinked_bytes(self.job))
        self.usage.cache = max(self.usage.cache, disk_bytes(self.cache))

    def stop(self) -> None:
        """Send SIGKILL to whatever is left of the command."""
        self.usage.seconds = self.elapsed
        self.scan()
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self.usage.status = self.job.wait()


def measure(command: list[str], folder: Path, kill_after: float = float("inf")) -> Usage:
    """Run a command that writes below `folder / "work"`, with its caches in `folder / "cache"`.

    Only Hugging Face's cache stays the usual one. Standard error is added to `folder / "log.txt"`.
    """
    work, cache = folder / "work", folder / "cache"
    (work / "tmp").mkdir(parents=True, exist_ok=True)
    places = {"XDG_CACHE_HOME": cache, "TMPDIR": work / "tmp", "HF_HOME": constants.HF_HOME}
    os.sync()
    job = psutil.Popen(
        command,
        env=os.environ | {name: str(path) for name, path in places.items()},
        cwd=Path(__file__).parent,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )
    meter = _Meter(job, work, cache)
    with job.stderr, (folder / "log.txt").open("a") as log:
        print("$", *command, file=log, flush=True)
        copying = threading.Thread(target=meter.copy_lines, args=[log])
        copying.start()
        try:
            meter.watch(kill_after)
        finally:
            meter.stop()
            copying.join()
    return meter.usage
