"""The only way to the extension, so that the checks and the adapter always come first."""

import sys

from . import adapter, cache, checks

checks.check_without_torch()
try:
    from .. import _native as native
except ImportError as error:
    raise ImportError(
        f"torcharena's extension does not load: {error}. "
        f"For the cause, run: {sys.executable} -m torcharena doctor"
    ) from error

checks.check()
adapter_file = adapter.find()
try:
    native.load_adapter(str(adapter_file), *checks.torch_minor())
except ImportError as error:
    raise ImportError(
        f"torcharena's adapter {adapter_file} does not load: {error}. If its folder is mounted "
        f"noexec, set TORCHARENA_CACHE to another. To compile a new one, run: {cache.REBUILD}"
    ) from None

__all__ = ["adapter_file", "native"]
