"""Closing frees the weights that native code keeps for TorchScript and quantized modules."""

import gc
import io
import threading

import pytest
import torch
from torch import nn

from support import MIB, isolated
from torcharena import ArenaWarning, ReleasedError, arena, is_released, own, release, unscoped

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(512, 512), nn.Linear(512, 512))
        self.table = torch.ones(512, 512)
        self.register_buffer("scale", torch.ones(512))

    def forward(self, x):
        return self.layers(x) * self.scale + self.table[0]

    @torch.jit.export
    def encode(self, x):
        return self.layers(x)


def reloaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


def frozen():
    with unscoped():
        return torch.jit.freeze(torch.jit.script(Scaled().eval()))


def quantized(module):
    return torch.ao.quantization.quantize_dynamic(module)


MAKERS = {
    "scripted": lambda: torch.jit.script(Scaled()),
    "traced": lambda: torch.jit.trace(nn.Sequential(nn.Linear(512, 2048)), torch.ones(1, 512)),
    "in a scripted Sequential": lambda: torch.jit.script(nn.Sequential(Scaled())),
    "loaded": lambda: reloaded(torch.jit.script(Scaled())),
    "frozen and loaded": lambda: reloaded(frozen()),
    "inside a plain module": lambda: nn.Sequential(torch.jit.script(Scaled())),
}


@needs_torchscript
@pytest.mark.parametrize("end", [release, lambda model: own(model).close()])
@pytest.mark.parametrize("kind", MAKERS)
def test_a_torchscript_module_gives_up_its_weights_and_raises(kind, end):
    with arena(release="none") as block, torch.no_grad():
        model = MAKERS[kind]()
        model(torch.ones(1, 512))
    gc.collect()
    parameters, before = list(model.parameters()), block.stats.live_bytes
    end(model)
    assert before >= 2 * MIB and block.stats.live_bytes < MIB // 8
    assert all(map(is_released, parameters)) and repr(model)
    with pytest.raises(ReleasedError, match=r"released +.*test_native_modules"):
        model(torch.ones(1, 512))


@needs_torchscript
def test_an_exported_method_raises_too():
    with own(torch.jit.script(Scaled())) as model:
        assert model.encode(torch.ones(512)).shape == (512,)
    with pytest.raises(ReleasedError):
        model.encode(torch.ones(512))


@pytest.mark.parametrize("layer", [nn.Linear, nn.LSTM, nn.GRUCell])
def test_a_quantized_module_lets_go_of_its_packed_weights_and_raises(layer):
    def packed():
        values = (value for module in model.modules() for value in vars(module).values())
        return [value for value in values if isinstance(value, torch.ScriptObject)]

    model, x = (
        quantized(nn.Sequential(layer(8, 8))),
        torch.ones((1, 1, 8) if layer is nn.LSTM else (1, 8)),
    )
    assert model(x) is not None and packed()
    own(model).close()
    assert not packed()
    with pytest.raises(ReleasedError):
        model(x)


@pytest.mark.parametrize(
    "make", [pytest.param(lambda it: torch.jit.script(it), marks=needs_torchscript), quantized]
)
def test_what_another_handle_owns_lives_until_that_one_closes(make):
    shared = make(nn.Sequential(nn.Linear(8, 8)))
    expected = shared(torch.ones(1, 8))
    with own(nn.Sequential(shared)) as second:
        own(nn.Sequential(shared)).close()
        assert torch.equal(second(torch.ones(1, 8)), expected)
    with pytest.raises(ReleasedError):
        shared(torch.ones(1, 8))


@needs_torchscript
def test_closing_says_when_torch_itself_keeps_the_weights():
    with pytest.warns(ArenaWarning, match=r"2.0 MiB .* torch.jit.load"):
        own(frozen()).close()


def test_adopt_says_that_it_cannot():
    with arena() as block, pytest.warns(ArenaWarning, match=r"own\(\) or release\(\)"):
        block.adopt(quantized(nn.Sequential(nn.Linear(2, 2))))


@needs_torchscript
@isolated
def test_a_call_on_another_thread_is_right_or_raises():
    def serve():
        with pytest.raises(ReleasedError), torch.no_grad():
            while True:
                assert torch.equal(model(x), expected)
                started.set()

    torch.set_num_threads(1)
    x = torch.ones(64, 512)
    for _ in range(4):
        model, started = torch.jit.script(Scaled()), threading.Event()
        expected, thread = model(x), threading.Thread(target=serve)
        thread.start(), started.wait()
        own(model).close()
        thread.join()
