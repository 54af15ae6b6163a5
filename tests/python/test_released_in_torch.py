"""Handing a released tensor to libtorch, in each place where it takes one back from Python.

A case takes a tensor of shape (2,). It runs once with a live one, which shows that it is sound, and
once with a released one. Each has a process of its own, so that a crash hides no other case.
"""

import contextlib
import copy
import functools
import inspect
import io
import os
import pickle
import re
import signal
import tempfile
import traceback
import warnings

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.distributed as dist
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from support import isolated
from torcharena import ReleasedError, release


def released():
    tensor = torch.ones(2)
    release(tensor)
    return tensor


def leaf():
    return torch.ones(2, requires_grad=True)


def gradient(function):
    x = leaf()
    function(x).sum().backward()
    return x.grad


def tangent(function, seed=None):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(torch.ones(2), torch.ones(2) if seed is None else seed)
        return forward_ad.unpack_dual(function(dual)).tangent


def within(context, work):
    with context:
        return work()


def function(**methods):
    """The `apply` of a custom Function that copies its input, apart from the given methods."""
    copying = {
        "forward": lambda x: x.clone(),
        "setup_context": lambda ctx, inputs, output: None,
        "backward": lambda ctx, grad, *_: grad,
        "jvp": lambda ctx, grad: grad,
    }
    members = {name: staticmethod(it) for name, it in (copying | methods).items()}
    return type("Custom", (torch.autograd.Function,), members).apply


def marked(mark, t):
    setup = lambda ctx, inputs, output: getattr(ctx, mark)(t)  # noqa: E731
    return function(forward=lambda x: t, setup_context=setup)(leaf())


def saving(t):
    return function(
        setup_context=lambda ctx, *_: (ctx.save_for_backward(t), ctx.save_for_forward(t)),
        backward=lambda ctx, grad: ctx.saved_tensors[0],
        jvp=lambda ctx, grad: ctx.saved_tensors[0],
    )


FUNCTIONS = {
    "forward": lambda t: function(forward=lambda x: t)(leaf()),
    "forward without grad": lambda t: function(forward=lambda x: t)(torch.ones(2)),
    "second output": lambda t: function(forward=lambda x: (x + 1, t))(leaf())[1],
    "input": lambda t: function()(t),
    "input that is returned": lambda t: function(forward=lambda x, y: y)(leaf(), t),
    "mark_dirty": lambda t: marked("mark_dirty", t),
    "mark_non_differentiable": lambda t: marked("mark_non_differentiable", t),
    "save_for_backward": lambda t: gradient(saving(t)),
    "save_for_forward": lambda t: tangent(saving(t)),
    "backward": lambda t: gradient(function(backward=lambda ctx, grad: t)),
    "jvp": lambda t: tangent(function(jvp=lambda ctx, grad: t)),
    "forward beside jvp": lambda t: tangent(function(forward=lambda x: t)),
    "vmap": lambda t: torch.vmap(function(vmap=lambda *_: (t, 0)))(torch.ones(2)),
    "under func.grad": lambda t: torch.func.grad(lambda x: function(forward=lambda x: t)(x).sum())(
        torch.ones(2)
    ),
}


def hooked(register):
    def double(x):
        y = x * 2
        register(x, y)
        return y

    return gradient(double)


def module_hook(kind, result):
    module = nn.Linear(2, 2)
    getattr(module, f"register_{kind}_hook")(lambda *_: result)
    return gradient(lambda x: module(x) * x)


def saved_hooks(pack, unpack):
    hooks = torch.autograd.graph.saved_tensors_hooks(pack, unpack)
    return within(hooks, lambda: gradient(torch.sin))


def checkpointed(t, reentrant):
    return checkpoint(lambda x: t, leaf(), use_reentrant=reentrant)


def recomputed(t, reentrant):
    factors = [t, torch.ones(2)]
    return gradient(lambda x: checkpoint(lambda x: x * factors.pop(), x, use_reentrant=reentrant))


def anomalous(work):
    return within(torch.autograd.detect_anomaly(), work)


HOOKS = {
    "tensor": lambda t: hooked(lambda x, y: y.register_hook(lambda _: t)),
    "leaf": lambda t: hooked(lambda x, y: x.register_hook(lambda _: t)),
    "post-accumulate": lambda t: hooked(
        lambda x, y: x.register_post_accumulate_grad_hook(lambda x: setattr(x, "grad", t))
    ),
    "before a node": lambda t: hooked(lambda x, y: y.grad_fn.register_prehook(lambda _: (t,))),
    "after a node": lambda t: hooked(lambda x, y: y.grad_fn.register_hook(lambda *_: (t, None))),
    "a node's call": lambda t: leaf().sin().grad_fn(t),
    "before forward": lambda t: module_hook("forward_pre", t),
    "after forward": lambda t: module_hook("forward", t),
    "before backward": lambda t: module_hook("full_backward_pre", (t,)),
    "after backward": lambda t: module_hook("full_backward", (t,)),
    "pack": lambda t: saved_hooks(lambda _: t, lambda packed: packed),
    "unpack": lambda t: saved_hooks(lambda _: None, lambda _: t),
    "checkpoint": lambda t: checkpointed(t, reentrant=False),
    "reentrant checkpoint": lambda t: checkpointed(t, reentrant=True),
    "recomputation": lambda t: recomputed(t, reentrant=False),
    "reentrant recomputation": lambda t: recomputed(t, reentrant=True),
    "anomaly mode, forward": lambda t: anomalous(lambda: FUNCTIONS["forward"](t)),
    "anomaly mode, backward": lambda t: anomalous(lambda: FUNCTIONS["backward"](t)),
}


def kernel(t, key, x, schema="(Tensor x) -> Tensor"):
    with torch.library._scoped_library("trial", "FRAGMENT") as library:
        library.define(f"op{schema}")
        library.impl("op", lambda x: t, key)
        return torch.ops.trial.op(x)


def custom_op(forward=torch.clone, fake=torch.empty_like, backward=lambda ctx, grad: grad):
    schema = "(Tensor x) -> Tensor"
    op = torch.library.custom_op("trial::custom", forward, mutates_args=(), schema=schema)
    op.register_fake(fake)
    op.register_autograd(backward)
    return op


def subclass(t, protocol):
    members = {"__torch_function__": torch._C._disabled_torch_function_impl}
    members[protocol] = classmethod(lambda *_, **__: t)
    return torch.Tensor._make_subclass(type("Sub", (torch.Tensor,), members), torch.ones(2), True)


def mode(t, base, protocol, work):
    x = leaf()
    return within(type("Mode", (base,), {protocol: lambda *_, **__: t})(), lambda: work(x))


def dispatching(t, work):
    return mode(t, TorchDispatchMode, "__torch_dispatch__", work)


OVERRIDES = {
    "CPU kernel": lambda t: kernel(t, "CPU", leaf()),
    "CPU kernel without grad": lambda t: kernel(t, "CPU", torch.ones(2)),
    "kernel's list": lambda t: kernel([t], "CPU", leaf(), "(Tensor x) -> Tensor[]")[0],
    "kernel's view": lambda t: kernel(t, "CPU", leaf(), "(Tensor(a) x) -> Tensor(a)"),
    "autograd kernel": lambda t: kernel(t, "Autograd", leaf()),
    "custom_op": lambda t: custom_op(lambda x: t)(leaf()),
    "custom_op's fake": lambda t: custom_op(fake=lambda x: t)(leaf().to("meta")),
    "custom_op's backward": lambda t: gradient(custom_op(backward=lambda ctx, grad: t)),
    "subclass dispatch": lambda t: subclass(t, "__torch_dispatch__").sin(),
    "subclass function": lambda t: within(
        torch._C._EnableTorchFunction(), subclass(t, "__torch_function__").sin
    ),
    "dispatch mode": lambda t: dispatching(t, torch.sin),
    "dispatch mode, saved result": lambda t: dispatching(t, torch.exp),
    "dispatch mode, detach": lambda t: dispatching(t, torch.detach),
    "dispatch mode, factory": lambda t: dispatching(t, lambda _: leaf()),
    "function mode": lambda t: mode(t, TorchFunctionMode, "__torch_function__", torch.sin),
}


def compiled(t):
    double = torch.compile(lambda x: x * 2, backend="eager")
    double(torch.ones(2))
    return double(t)


def profiled(work):
    profile = torch.autograd.profiler.profile(record_shapes=True, profile_memory=True)
    try:
        with profile, contextlib.ExitStack() as afterwards:
            afterwards.callback(torch.ones(3).tan)
            return work()
    finally:
        later = [it.input_shapes for it in profile.function_events if it.name == "aten::tan"]
        assert later == [[[3]]]


TRANSFORMS = {
    "vmap's input": lambda t: torch.vmap(torch.sin)(t),
    "vmap's result": lambda t: torch.vmap(lambda x: t)(torch.ones(2)),
    "grad's input": lambda t: torch.func.grad(torch.sum)(t),
    "grad's extra result": lambda t: torch.func.grad(lambda x: (x.sum(), t), has_aux=True)(leaf())[
        1
    ],
    "vjp's cotangent": lambda t: torch.func.vjp(torch.sin, torch.ones(2))[1](t)[0],
    "jvp's tangent": lambda t: torch.func.jvp(torch.sin, (torch.ones(2),), (t,))[1],
    "jvp's result": lambda t: torch.func.jvp(lambda x: t, (leaf(),), (torch.ones(2),))[1],
    "functionalize's input": lambda t: torch.func.functionalize(torch.sin)(t),
    "functionalize's result": lambda t: torch.func.functionalize(lambda x: t)(torch.ones(2)),
    "functional_call": lambda t: torch.func.functional_call(nn.Linear(2, 2), {"bias": t}, leaf()),
    "make_dual": lambda t: tangent(torch.sin, t),
    "compiled": compiled,
    "profiled operator": lambda t: profiled(lambda: torch.ones(2) + t),
    "profiled list": lambda t: profiled(lambda: torch.cat([torch.ones(2), t])),
    "profiled result": lambda t: profiled(lambda: kernel(t, "CPU", leaf())),
    "profiled Function": lambda t: profiled(lambda: function()(t)),
    "profiled backward": lambda t: profiled(lambda: FUNCTIONS["backward"](t)),
}


def changed(change):
    x = torch.ones(2)
    change(x)
    return x


def future(t):
    result = torch.futures.Future()
    result.set_result(t)
    return result


def reloaded(t):
    torch.save(t, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


VALUES = {
    "grad": lambda t: changed(lambda x: setattr(x, "grad", t)),
    "data": lambda t: changed(lambda x: setattr(x, "data", t)),
    "set_": lambda t: changed(lambda x: x.set_(t)),
    "assigned item": lambda t: changed(lambda x: x.__setitem__(..., t)),
    "assigned by mask": lambda t: changed(lambda x: x.__setitem__(x > 0, t)),
    "gradient": lambda t: leaf().sin().backward(t) or torch.ones(2),
    "grad_outputs": lambda t: torch.autograd.grad((x := leaf()).sin(), x, t)[0],
    "DLPack": lambda t: torch.from_dlpack(torch.utils.dlpack.to_dlpack(t)),
    "pickle": lambda t: pickle.loads(pickle.dumps(t)),
    "save": reloaded,
    "deepcopy": lambda t: copy.deepcopy([t])[0],
    "nested": lambda t: torch.nested.nested_tensor([t]).unbind()[0],
    "foreach": lambda t: torch._foreach_add([torch.ones(2)], [t])[0],
    "future": lambda t: future(t).wait(),
    "future's callback": lambda t: future(1).then(lambda _: t).wait(),
}


def script(source):
    return torch.jit.CompilationUnit(f"def run(x):\n  return {source}\n").run


def python_op(t):
    @torch.jit.ignore
    def outside(x):
        return t

    @torch.jit.script
    def run(x):
        return outside(x) + x

    return run(leaf())


def warmed_up(run):
    for _ in range(3):
        run(leaf())
    return run


def scripted_bias(t):
    module = torch.jit.script(nn.Linear(2, 2))
    module.bias = t
    return module(leaf())


TORCHSCRIPT = {
    "argument": lambda t: script("x.sin()")(t),
    "argument that is returned": lambda t: script("x")(t),
    "optimized graph": lambda t: warmed_up(script("x.sin() * x + 1"))(t),
    "shape": lambda t: torch.ones(script("x.size()")(t)),
    "requires_grad": lambda t: torch.tensor(script("x.requires_grad")(t)),
    "attribute": scripted_bias,
    "Python operator": python_op,
    "traced input": lambda t: torch.jit.trace(lambda x: x.sin(), t)(leaf()),
    "traced constant": lambda t: torch.jit.trace(lambda x: x + t, leaf())(leaf()),
    "trace's argument": lambda t: torch.jit.trace(lambda x: x.sin(), leaf())(t),
    "fork": lambda t: torch.jit.wait(torch.jit.fork(lambda: t)),
}


def alone_in_a_group(work):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        store = dist.FileStore(f"{folder}/store", 1)
        dist.init_process_group("gloo", store=store, rank=0, world_size=1)
        try:
            return changed(work)
        finally:
            dist.destroy_process_group()


def communicated(t):
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1, bias=False))
    model.register_comm_hook(None, lambda state, bucket: future(t))
    gradient(model)


COLLECTIVES = {
    "all_reduce": lambda t: alone_in_a_group(lambda x: dist.all_reduce(t)),
    "broadcast": lambda t: alone_in_a_group(lambda x: dist.broadcast(t, 0)),
    "all_gather": lambda t: alone_in_a_group(lambda x: dist.all_gather([t], x)),
    "the group's method": lambda t: alone_in_a_group(
        lambda x: dist.group.WORLD.allreduce([t]).wait()
    ),
    "communication hook": lambda t: alone_in_a_group(lambda x: communicated(t)),
}


def failure_in_a_fork(check, *arguments):
    """What went wrong, as text, or nothing."""
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            check(*arguments)
        except BaseException:
            os.write(writer, traceback.format_exc(-3)[-700:].encode())
        finally:
            os._exit(0)
    os.close(writer)
    with open(reader) as pipe:
        text = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return f"ended with {status}" if status else text


def overriding(enabled):
    return torch.enable_grad() if enabled else torch._C.DisableTorchFunctionSubclass()


def check_refusal(case, expected):
    case(torch.ones(2)).sum()
    for enabled in (True, False):
        with pytest.raises(expected, match="was released"), overriding(enabled):
            # Torch may pass the tensor along unread. Then it is the first use that raises.
            case(released()).sum()


def check_all(cases, expected=ReleasedError):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    tangent(torch.sin)  # it takes a second to set up, which each fork would repeat
    failures = {name: failure_in_a_fork(check_refusal, it, expected) for name, it in cases.items()}
    assert not any(failures.values()), "\n".join(f"{k}: {v}" for k, v in failures.items() if v)


GROUPS = {
    "functions": FUNCTIONS,
    "hooks": HOOKS,
    "overrides": OVERRIDES,
    "transforms": TRANSFORMS,
    "values": VALUES,
    "collectives": COLLECTIVES,
}


@pytest.mark.parametrize("group", GROUPS)
@isolated
def test_a_released_tensor_raises_wherever_torch_takes_it_back(group):
    check_all(GROUPS[group])


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@isolated
def test_torchscript_passes_the_message_on():
    # Its interpreter turns every exception into a RuntimeError.
    check_all(TORCHSCRIPT, RuntimeError)


@isolated
def test_a_forgotten_keep_in_forward_raises_from_apply():
    with pytest.raises(ReleasedError):
        function(forward=lambda x: released())(leaf())


@isolated
def test_a_view_operator_cannot_return_a_released_tensor():
    # Autograd refuses it by a field, before it calls anything that could raise our error.
    with pytest.raises(RuntimeError, match="already had autograd metadata"):
        dispatching(released(), lambda x: x.view(2))


# Torch answers these from plain fields, with no call that a native tensor could intercept. None
# reads values, shape, storage or gradient. Only code that switches overrides off gets this far.
FIELDS = set(
    """
    dtype element_size itemsize is_complex is_floating_point is_signed grad_dtype is_conj is_neg
    is_inference is_mkldnn is_nested is_quantized is_sparse name names has_names volatile
    grad_fn is_leaf output_nr requires_grad= retains_grad volatile= names=
    """.split()  # noqa: SIM905
)


def native_uses():
    """Each name in `TensorBase`, with calls that might suit it."""
    for name, member in vars(torch._C.TensorBase).items():
        if inspect.isdatadescriptor(member):
            yield name, member.__get__
            for value in (None, True, torch.ones(2)):
                yield f"{name}=", lambda x, member=member, value=value: member.__set__(x, value)
        elif callable(member):
            for shape in ("x", "x0", "xt", "tx", "x00", "xs", "xtt", "xf", "cx", "xc", "t0x"):
                yield name, functools.partial(call, member, shape)


def call(method, shape, x):
    kinds = {"x": x, "t": torch.ones(2), "0": 0, "s": (2,), "f": lambda *_: 0, "c": torch.Tensor}
    return method(*(kinds[letter] for letter in shape))


@isolated
def test_every_native_method_raises_with_overrides_off():
    warnings.simplefilter("ignore")
    refused, answered = set(), set()
    for name, use in native_uses():
        with torch._C.DisableTorchFunction():
            try:
                if use(torch.ones(2)) is NotImplemented:
                    continue
            except Exception:
                continue
            try:
                if use(tensor := released()) is not tensor:
                    answered.add(name)
            except ReleasedError:
                refused.add(name)
    assert not {name for name in answered - FIELDS if not re.match("_[^_]", name)}
    assert {"requires_grad", "grad", "data_ptr", "shape"} <= refused
    assert len(refused) > 400, len(refused)
