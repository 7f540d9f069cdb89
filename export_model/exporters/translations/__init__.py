"""The ops that we translate ourselves, with one file for each family. onnxscript covers the rest.

The files are in `math/`, `nn/` and `tensor/`. Importing one registers its ops in `tables.py`.
"""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
