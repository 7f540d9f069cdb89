"""The ops that we translate ourselves, one file for each family. onnxscript covers the rest.

Importing a file enters its ops in the tables of `tables.py`.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
