import os

# pytester gives its children another home, where each would compile an adapter of its own.
os.environ.setdefault("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
