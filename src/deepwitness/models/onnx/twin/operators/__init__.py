"""ONNX's operators in PyTorch, one file for each family. Importing this package registers them."""

import importlib
import pkgutil

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
