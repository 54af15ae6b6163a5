"""The `%%arena` cell magic.

An ordinary magic is a function call, so it could not `await`. This one rewrites the cell into a
`with` statement instead, and leaves running it to IPython. That takes two steps, since indenting
the text would change its strings: the first line becomes a string, then the syntax tree is changed.
"""

import ast
import contextlib
from collections.abc import Iterator
from typing import Any

from IPython.core.magic import no_var_expand, output_can_be_silenced
from IPython.display import display

from .._api import arena, keep
from .detach import without_graphs

_MARK = "%%arena "
_CALL = "get_ipython().run_cell_magic('arena', "
# How a cell reaches this module, with no name added to the user's namespace.
_HERE = f"__import__({__name__!r}, fromlist=['_'])"

_held: list[object] = []


@contextlib.contextmanager
def prepare(*args: Any, **options: Any) -> Iterator[None]:
    """Makes the arena, for the cell to take. It shows a profile, which the cell has no name for."""
    block = arena(*args, **options)
    _held[:] = [block]
    try:
        yield
    finally:
        if options.get("profile"):
            report = block.report()
            forms = {"text/plain": str(report), "text/html": report._repr_html_()}
            display(forms, raw=True)  # type: ignore[no-untyped-call]


def shown(value: object) -> object:
    """IPython's history holds what it shows for good, so that must not pin a graph."""
    return keep(without_graphs(keep(value)))


def hold(value: object) -> None:
    """Carries the last expression's value out of the `with`."""
    _held[:] = [shown(value)]


def take() -> object:
    return _held.pop() if _held else None


def _expression(source: str, place: ast.AST) -> Any:
    tree = ast.parse(source, mode="eval").body
    for node in ast.walk(tree):
        ast.copy_location(node, place)
    return tree


def _pass_through(function: str, statement: ast.Expr) -> None:
    call = _expression(f"{_HERE}.{function}()", statement)
    call.args, statement.value = [statement.value], call


def _assigned_name(statement: ast.stmt) -> str | None:
    match statement:
        case (
            ast.Assign(targets=[ast.Name(name)])
            | ast.AugAssign(target=ast.Name(name))
            | ast.AnnAssign(target=ast.Name(name))
        ):
            return name
    return None


class _Rewriter(ast.NodeTransformer):
    def __init__(self, shell: Any) -> None:
        self.shell = shell

    def __call__(self, lines: list[str]) -> list[str]:
        """Gets the call that IPython has made of the cell."""
        if len(lines) != 1 or not lines[0].startswith(_CALL):
            return lines
        match ast.parse(lines[0]).body:
            case [ast.Expr(ast.Call(args=[_, ast.Constant(str(line)), ast.Constant(str(cell))]))]:
                return self.marked(line, cell).splitlines(keepends=True)
        return lines

    def marked(self, line: str, cell: str) -> str:
        ast.parse(f"arena({line}\n)", "%%arena")  # IPython drops a transformer that raises later
        # IPython strips leading blank lines, which would shift the lines in a traceback.
        blank = cell[: len(cell) - len(cell.lstrip())].count("\n")
        return repr(_MARK + line) + "\n" * (1 + blank) + str(self.shell.transform_cell(cell))

    def visit_Module(self, module: ast.Module) -> ast.Module:
        match module.body:
            case [ast.Expr(ast.Constant(str(text))) as mark, *body] if text.startswith(_MARK):
                try:
                    block = _expression(f"{_HERE}.prepare({text.removeprefix(_MARK)}\n)", mark)
                except SyntaxError:  # the user's own string
                    return module
                module.body = self._in_block(block, self.visit_Module(ast.Module(body, [])).body)
        return module

    def _in_block(self, block: ast.expr, body: list[ast.stmt]) -> list[ast.stmt]:
        futures = [it for it in body if getattr(it, "module", None) == "__future__"]
        # `global` means nothing here, and may follow a use only in a statement of its own.
        body = [it for it in body if it not in futures and not isinstance(it, ast.Global)]
        mode = self.shell.ast_node_interactivity
        if mode == "last_expr_or_assign" and body and (name := _assigned_name(body[-1])):
            body.append(ast.copy_location(ast.Expr(_expression(name, body[-1])), body[-1]))
        after: list[ast.stmt] = []
        if body and isinstance(last := body[-1], ast.Expr):
            _pass_through("hold", last)
            after = [ast.copy_location(ast.Expr(_expression(f"{_HERE}.take()", last)), last)]
        elif mode == "last":
            after = [ast.copy_location(ast.Pass(), block)]  # or all of the block would be shown
        for statement in body[:-1] if after else body:
            if mode == "all" and isinstance(statement, ast.Expr):
                _pass_through("shown", statement)
        managers = [block, _expression(f"{_HERE}.take()", block)]
        statement = ast.With([ast.withitem(it) for it in managers], body or [ast.Pass()])
        return [*futures, ast.fix_missing_locations(ast.copy_location(statement, block)), *after]


def register(shell: Any) -> None:
    rewriter = _Rewriter(shell)

    def run_cell(line: str, cell: str) -> object:
        """Runs the cell in an arena. The rest of the line holds the arguments of `arena`.

        The value of a last expression is kept, and shown without its autograd graph.
        """
        # Only a direct call gets here, such as `shell.run_cell_magic("arena", ...)`.
        source = rewriter.marked(line, cell)
        file = shell.compile.cache(source)
        body = shell.transform_ast(shell.compile.ast_parse(source, filename=file)).body
        has_value = isinstance(body[-1], ast.Expr)
        code = shell.compile(ast.Module(body[:-1] if has_value else body, []), file, "exec")
        exec(code, shell.user_global_ns, shell.user_ns)
        return take() if has_value else None

    shell.register_magic_function(output_can_be_silenced(no_var_expand(run_cell)), "cell", "arena")
    for transformers in (shell.input_transformers_post, shell.ast_transformers):
        # `%reload_ext` leaves the old one behind.
        transformers[:] = [rewriter, *(it for it in transformers if not isinstance(it, _Rewriter))]
