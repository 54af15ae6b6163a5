"""Finds when the response that a web framework's middleware has asked for has been sent."""

import contextlib
import inspect
import sys
import weakref

from .calls import mark, outermost_first


def responding_task() -> object:
    """In Starlette's `dispatch`, as under `@app.middleware("http")`: a future of the response."""
    middleware = getattr(sys.modules.get("starlette.middleware.base"), "BaseHTTPMiddleware", None)
    if middleware is None:
        return None
    code = getattr(inspect.unwrap(middleware.__call__), "__code__", None)
    calls = [frame for frame in outermost_first(sys._getframe(1)) if frame.f_code is code]
    try:
        request = sys.modules["asyncio"].current_task() if calls else None
    except RuntimeError:  # another event loop than asyncio's
        return None
    if request is None or (call := mark(calls[-1])) is None:
        return request
    # With a client in the same process, the request's task goes on after the middleware's end.
    returned = request.get_loop().create_future()

    def end() -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            returned.get_loop().call_soon_threadsafe(returned.cancel)

    weakref.finalize(call, end).atexit = False
    request.add_done_callback(returned.cancel)
    returned.add_done_callback(lambda _: request.remove_done_callback(returned.cancel))
    return returned
