"""A virtual environment with only the runtime's dependencies, which are linked from this one."""

import json
import os
import subprocess
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
_COMMANDS = """
import json, sys
from click.testing import CliRunner
from export_model.cli.main import main

results = [CliRunner().invoke(main, args, catch_exceptions=False) for args in json.loads(sys.argv[1])]
print(json.dumps([dict(exit_code=x.exit_code, stdout=x.stdout, stderr=x.stderr) for x in results]))
"""


def project(folder):
    return tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))["project"]


def with_their_dependencies(requirements):
    found, waiting = {}, list(map(Requirement, requirements))
    while waiting:
        requirement = waiting.pop()
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            distribution = metadata.distribution(requirement.name)
            if distribution.name not in found:
                found[distribution.name] = distribution
                waiting += map(Requirement, distribution.requires or [])
    return found


class Environment:
    def __init__(self, folder, with_code=True, also=()):
        venv.create(folder, symlinks=True)
        self.bin = folder / "bin"
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        requirements = [*project(ROOT / "runtime")["dependencies"], *also]
        for distribution in with_their_dependencies(requirements).values():
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                (self.packages / name).symlink_to(distribution.locate_file(name))
        if with_code:
            (self.packages / "export_model").symlink_to(ROOT / "export_model")

    def run(self, program, *args, **options):
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [self.bin / program, *map(str, args)]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def python(self, script, *args):
        return self.run("python", "-P", "-c", script, *args)

    def commands(self, *commands):
        """Run several commands of export-model in one process, and return their results."""
        printed = self.python(_COMMANDS, json.dumps(commands, default=str))
        return [SimpleNamespace(**result) for result in json.loads(printed)]
