"""Reads who imports whom, from Rust and Python sources. A module is the tuple of its path.

Each module must be a file of its own. Inline `mod tests` blocks are left out.
"""

import ast
import re

NOT_CODE = re.compile(r"//[^\n]*|/\*.*?\*/|'(?:\\.|[^\\'])'|\"(?:\\.|[^\\\"])*\"", re.DOTALL)
USE = re.compile(r"(pub(?:\([^)]*\))?\s+)?\buse\s+([^;]+);")
PATH = re.compile(r"(?<![\w:])\w+(?:::\w+)+")
INLINE_TESTS = re.compile(r"^mod tests \{.*?^\}", re.DOTALL | re.MULTILINE)


def modules(folder, suffix, own_name):
    """A folder's own file, `mod.rs` or `__init__.py`, has the folder's path."""
    paths = {file: file.relative_to(folder).with_suffix("").parts for file in folder.rglob(suffix)}
    return {path[:-1] if path[-1] == own_name else path: file for file, path in paths.items()}


def flatten(tree):
    """`a::{b, c as d}` gives the names `b` and `d`, each with its path."""
    while braces := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        prefix, leaves = braces[1], filter(str.strip, braces[2].split(","))
        spread = ",".join(prefix + leaf.strip() for leaf in leaves)
        tree = tree[: braces.start()] + spread + tree[braces.end() :]
    for leaf in filter(str.strip, tree.split(",")):
        path, *alias = re.split(r"\s+as\s+", leaf.strip())
        path = tuple(path.removesuffix("::self").split("::"))
        yield (alias or path)[-1], path


class Crate:
    def __init__(self, folder):
        self.files = modules(folder, "*.rs", "mod")
        self.code = {
            module: INLINE_TESTS.sub("", NOT_CODE.sub("", file.read_text()))
            for module, file in self.files.items()
        }
        self.names = {
            module: dict(leaf for use in USE.finditer(code) for leaf in flatten(use[2]))
            for module, code in self.code.items()
        }

    def paths(self, module):
        """All that it names, in full. A re-export is no use: it counts where it is imported."""
        code, names = self.code[module], self.names[module]
        for use in USE.finditer(code):
            if not use[1]:
                yield from (path for _, path in flatten(use[2]))
        for path in PATH.findall(USE.sub("", code)):
            first, *rest = path.split("::")
            yield (*names.get(first, [first]), *rest)

    def home(self, module, path):
        """The module that defines what `path` means in `module`, or None for another crate's."""
        if path[0] not in ("crate", "super", "self") and (*module, path[0]) not in self.files:
            return None
        for index, name in enumerate(path):
            if name in ("crate", "super"):
                module = module[:-1] if name == "super" else ()
            elif (*module, name) in self.files:
                module = (*module, name)
            elif origin := self.names.get(module, {}).get(name):
                return self.home(module, (*origin, *path[index + 1 :]))
            elif name != "self":
                break
        return module

    def imports(self):
        homes = {(it, self.home(it, path)) for it in self.files for path in self.paths(it)}
        return {(user, used) for user, used in homes if used not in (None, user)}


def python_imports(folder):
    """Those inside functions and under `TYPE_CHECKING` too."""
    files, found = modules(folder, "*.py", "__init__"), set()
    known = files.keys() | modules(folder, "*.pyi", "__init__").keys()
    for module, file in files.items():
        package = (folder.name, *file.relative_to(folder).parent.parts)
        for node in ast.walk(ast.parse(file.read_text())):
            if not isinstance(node, ast.Import | ast.ImportFrom):
                continue
            start = ()
            if isinstance(node, ast.ImportFrom):
                start = package[: len(package) + 1 - node.level] if node.level else ()
                start += tuple(node.module.split(".")) if node.module else ()
            for alias in node.names:
                root, *path = *start, *alias.name.split(".")
                if root == folder.name:
                    found.add((module, tuple(path if tuple(path) in known else path[:-1])))
    return {(user, used) for user, used in found if used != user}
