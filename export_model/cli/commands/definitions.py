"""The commands by name."""

from export_model.cli.commands.bench import bench
from export_model.cli.commands.generate import generate
from export_model.cli.commands.inspect import inspect
from export_model.cli.commands.optimize import optimize
from export_model.cli.commands.run import run
from export_model.cli.commands.validate import validate

COMMANDS = {str(x.name): x for x in (optimize, validate, inspect, bench, run, generate)}
