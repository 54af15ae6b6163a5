"""The hooks that are written in Python. The extension lists them, and installs them when needed."""
