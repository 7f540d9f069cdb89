"""What the benchmarks keep between runs, in BENCHMARK_DIR: checkpoints, graphs and results."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from export_model.execution.layer_timing import processor_name
from export_model.folder.caches import content_key

WORK = Path(
    os.environ.get("BENCHMARK_DIR", Path(__file__).parent.parent / "build" / "benchmarks")
).resolve()

Rebuild = Literal["always", "if changed", "never"]
"""When an earlier export of ours is made again."""
Results = dict[str, dict[str, Any]]
"""Each contender's measurements on one workload."""


def kept(name: str, build: Callable[[Path], object]) -> Path:
    """Return a folder that `build` fills once. An interrupted build is started again."""
    folder, partial = WORK / name, WORK / f"{name}.partial"
    if not folder.exists():
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        build(partial)
        partial.rename(folder)
    return folder


def kept_export(folder: Path, command: list[str], rebuild: Rebuild) -> Path:
    """Run the command that writes `folder`, unless the same code has on the same processor."""
    key_file, key = folder.with_name(f"{folder.name}.key"), content_key(command, processor_name())
    if rebuild != "always" and (folder / "report.json").exists():
        if key_file.exists() and key_file.read_text() == key:
            return folder
        if rebuild == "never":
            print(f"{folder.name} is reused, though its code, options or processor differed.")
            return folder
    key_file.unlink(missing_ok=True)
    start = time.perf_counter()
    output_of(command)
    key_file.write_text(key)
    print(f"Exported {folder.name} in {time.perf_counter() - start:.0f} s.", flush=True)
    return folder


def output_of(command: list[Any]) -> str:
    """Run a command. If it fails, stop with its message."""
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"This failed: {' '.join(map(str, command))}\n{done.stderr}")
    return done.stdout


def megabytes(graph: Path) -> float:
    """Return the size of a graph with its weights, which are in files of the same stem."""
    return sum(path.stat().st_size for path in graph.parent.glob(f"{graph.stem}.*")) / 1e6


def saved_results() -> dict[str, dict[str, Results]]:
    """Return the last run of each workload, by processor."""
    path = WORK / "speed.json"
    return json.loads(path.read_text()) if path.exists() else {}


def save_results(processor: str, workload: str, results: Results) -> None:
    """Replace a workload's results whole, since only times from one run can be compared."""
    saved = saved_results()
    saved.setdefault(processor, {})[workload] = results
    (WORK / "speed.json").write_text(json.dumps(saved, indent=1))
