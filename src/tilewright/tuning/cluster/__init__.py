"""Measures on other machines, through a standard Dask scheduler. Nothing else in the package imports Dask."""

import importlib.util

from tilewright.errors import ResourceError

if not all(map(importlib.util.find_spec, ("distributed", "cryptography"))):
    raise ResourceError("a cluster needs the extra 'cluster' (Dask): run `pip install 'tilewright[cluster]'`")
