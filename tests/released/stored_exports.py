"""The export folders that release 0.1.0 wrote. Never write them again."""

import hashlib
import json
import shutil
from pathlib import Path

STORED = Path(__file__).parent / "format-1"


def saved_report(folder):
    return json.loads((folder / "report.json").read_bytes())


def copy_of(name, destination):
    """Copy a stored folder, and take the samples that are not stored out of the copy's reports.

    To save space, four graphs have only their first six samples. No stored file was edited.
    """
    folder = Path(shutil.copytree(STORED / name, destination / name))
    for path in [*folder.glob("*/report.json"), folder / "report.json"]:
        saved, report = saved_report(path.parent), saved_report(path.parent)
        count = len(list(path.parent.glob("reference/inputs_*.npz")))
        for index in range(count, len(saved["samples"])):
            report["samples"].pop()
            for file in (f"reference/inputs_{index}.npz", f"reference/outputs_{index}.npz"):
                report["files"].remove(file)
                del report["checksums"][file]
        for component in saved["components"]:
            file = f"{component}/report.json"
            if (folder / file).read_bytes() != (STORED / name / file).read_bytes():
                report["checksums"][file] = hashlib.sha256((folder / file).read_bytes()).hexdigest()
        if report != saved:
            path.write_bytes(json.dumps(report).encode())
    return folder


def assert_holds(found, saved, key=None):
    """Every saved value is there, with its type. A later release may add keys."""
    if isinstance(saved, dict):
        for key, value in saved.items():
            assert_holds(found[key], value, key)
    elif isinstance(saved, list):
        for pair in zip(found, saved, strict=True):
            assert_holds(*pair)
    elif key == "margin_db":  # a float, which is saved as the integer 0 by default
        assert (found, type(found)) == (saved, float)
    else:
        assert (found, type(found)) == (saved, type(saved))
