"""Checks the environment, then loads the extension. It imports nothing else of the package.

The extension links no libtorch. It reaches torch through an *adapter*: the C++ shim, compiled for
one minor version of torch. A wheel ships several, and any other is compiled once and cached.
"""
