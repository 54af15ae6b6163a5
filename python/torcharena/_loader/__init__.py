"""Checks the environment, then loads the extension. It imports nothing else of the package."""
