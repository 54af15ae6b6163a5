"""Closes modules whose weights native code keeps: TorchScript ones and quantized ones.

Such a module lets go of its native object, and changes nothing inside it. So a call that is running
on another thread finishes, and the weights go when it does.
"""

from types import MethodType
from typing import Any, NoReturn

import torch

from .._errors import ReleasedError
from .._lines import Line, line_table
from .._loader.extension import native
from .warn import warn_once

WORTH_A_WARNING = 1 << 20


def drop_native_state(module: torch.nn.Module, line: Line) -> None:
    remedy = "Close or release a module after its last use."
    text = "\n".join(["this module was released.", *line_table(("released", line)), remedy])
    if isinstance(module, torch.jit.ScriptModule):
        kept = _bytes_that_torch_keeps(module)
        _turn_into_plain_module(module, text)
        if kept >= WORTH_A_WARNING:
            warn_once(
                f"{native.format_size(kept)} of this module's weights cannot be freed. They are "
                "constants in code that was frozen or traced in this process, and torch keeps "
                "that code for good. Save the module, and use what torch.jit.load returns.",
                line,
            )
        return
    attributes = vars(module)
    for name, value in list(attributes.items()):
        if isinstance(value, torch.ScriptObject):
            attributes[name] = _ReleasedWeights(text)


class _ReleasedWeights:
    """Stands in for packed weights, and raises when an operator is given it."""

    def __init__(self, text: str) -> None:
        self._text = text

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        given = [*args, *(kwargs or {}).values()]
        texts = (argument._text for argument in given if isinstance(argument, cls))
        raise ReleasedError(next(texts, "this module was released."))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else ReleasedError(self._text)


class ReleasedScriptModule(torch.nn.Module):
    """What a TorchScript module turns into. It still lists its parameters and submodules."""

    _text: str
    _methods: frozenset[str]

    def forward(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ReleasedError(self._text)

    def __getattr__(self, name: str) -> Any:
        return self.forward if name in self._methods else super().__getattr__(name)


def _bytes_that_torch_keeps(module: Any) -> int:
    script, compiled_here = module._c, torch.jit._state._python_cu
    if compiled_here.get_class(script.qualified_name) != script._type():
        return 0
    graphs = (script._get_method(name).graph for name in script._method_names())
    constants = (node for graph in graphs for node in graph.findAllNodes("prim::Constant"))
    return sum(
        node.t("value").numel() * node.t("value").element_size()
        for node in constants
        if node.hasAttribute("value") and node.kindOf("value") == "t"
    )


def _turn_into_plain_module(module: Any, text: str) -> None:
    attributes, plain = vars(module), vars(torch.nn.Module())
    for name in ("_parameters", "_buffers", "_modules"):
        plain[name] = dict(attributes[name].items())
    plain.update(_text=text, _methods=frozenset(module._c._method_names()))
    # The methods that scripting copied are bound to the original module, and would keep it alive.
    holds_weights = (torch.ScriptObject, torch.ScriptMethod, MethodType)
    for name, value in attributes.items():
        if not isinstance(value, holds_weights) and name != "_concrete_type":
            plain.setdefault(name, value)
    object.__setattr__(module, "__class__", ReleasedScriptModule)
    object.__setattr__(module, "__dict__", plain)
