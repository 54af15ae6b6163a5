import os
import sys

# A file in this folder, such as `html.py`, must not stand in for a module that the command needs.
if sys.path[0] == os.getcwd() and not sys.flags.safe_path:
    del sys.path[0]

from ._cli import main

sys.exit(main())
