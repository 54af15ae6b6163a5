"""The only way to the extension, so that the checks always come first."""

import sys

from . import adapter, checks

checks.check()
try:
    from .. import _native as native

    native.load_adapter(str(adapter.find()), 2, 15)
except ImportError as error:
    raise ImportError(
        f"torcharena's extension does not load: {error}. "
        f"For the cause, run: {sys.executable} -m torcharena doctor"
    ) from error

__all__ = ["native"]
