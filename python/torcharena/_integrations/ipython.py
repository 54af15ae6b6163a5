"""The `%%arena` cell magic."""

import ast
from typing import Any

from IPython.core.magic import no_var_expand

from .._api import arena, keep

# These stand in the user's namespace while the cell runs.
_ARENA, _SHOW = "_torcharena_cell", "_torcharena_show"


def register(shell: Any) -> None:
    def run_cell(line: str, cell: str) -> object:
        """Runs the cell in an arena. The rest of the line holds the arguments of `arena`.

        The value of a last expression is kept and shown.
        """
        shown: list[object] = []
        namespace = shell.user_ns
        block = eval(f"{_ARENA}({line}\n)", {_ARENA: arena}, namespace)
        source = shell.transform_cell(cell)
        file = shell.compile.cache(source)
        body = shell.transform_ast(shell.compile.ast_parse(source, filename=file)).body
        if body and isinstance(body[-1], ast.Expr):
            body[-1].value = ast.Call(ast.Name(_SHOW, ast.Load()), [body[-1].value], [])
        statement = ast.With([ast.withitem(ast.Name(_ARENA, ast.Load()))], body or [ast.Pass()])
        module = ast.fix_missing_locations(ast.Module([statement], []))
        namespace.update({_ARENA: block, _SHOW: lambda value: shown.append(keep(value))})
        try:
            exec(shell.compile(module, file, "exec"), shell.user_global_ns, namespace)
        finally:
            namespace.pop(_ARENA, None)
            namespace.pop(_SHOW, None)
        return shown.pop() if shown else None

    shell.register_magic_function(no_var_expand(run_cell), "cell", "arena")
