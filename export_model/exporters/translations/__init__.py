"""The ops that we translate ourselves, one file for each family. onnxscript covers the rest.

Importing a file enters its ops in the tables of `tables.py`.
"""

import importlib
import pkgutil

for _file in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_file.name}")
