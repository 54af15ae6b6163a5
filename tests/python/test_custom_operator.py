"""The sparse solve in `examples/`: another author's extension, beside ours in one process."""

import pytest
import torch
from sparse_solve import solve

from support import MIB, isolated, program, resident
from torcharena import ReleasedError, arena, is_released, release


def system(**changes):
    return {
        "size": 3,
        "rows": torch.tensor([0, 0, 1, 2, 2, 2]),
        "columns": torch.tensor([0, 2, 1, 0, 2, 2]),
        "values": torch.tensor([4.0, 1, 3, -2, 2, 3], dtype=torch.float64, requires_grad=True),
        "b": torch.tensor([1.0, 2, 3], dtype=torch.float64, requires_grad=True),
        **changes,
    }


def test_it_solves_and_passes_gradcheck_inside_an_arena():
    size, rows, columns, values, b = system().values()
    dense = torch.zeros(3, 3, dtype=torch.float64).index_put(
        (rows, columns), values, accumulate=True
    )
    with arena():
        x = solve(size, rows, columns, values, b)
        assert torch.allclose(x, torch.linalg.solve(dense, b))
        assert torch.autograd.gradcheck(
            lambda *rest: solve(size, rows, columns, *rest), (values, b)
        )
    assert is_released(x)


def test_its_result_counts_towards_the_arenas_limit():
    arguments = system()
    with arena(limit=8), pytest.raises(torch.OutOfMemoryError):
        solve(**arguments)


def test_a_second_derivative_raises():
    arguments = system()
    with pytest.raises(RuntimeError, match="only once"):
        torch.autograd.grad(solve(**arguments).sum(), arguments["b"], create_graph=True)


@pytest.mark.parametrize("version", ["2.1.0", "2.99.0+cpu"])
def test_it_refuses_a_torch_that_it_was_not_compiled_for(version):
    result = program(f"""
        import torch, sparse_solve
        torch.__version__ = {version!r}
        sparse_solve.solve(1, *[torch.zeros(1).long()] * 2, *[torch.ones(1).double()] * 2)
    """)
    error = result.stderr.splitlines()[-1]
    assert error.startswith("RuntimeError") and f"but {version} is running" in error


@isolated
def test_bad_input_is_an_exception_and_leaks_nothing():
    doubles, gone = lambda *values: torch.tensor(values, dtype=torch.float64), torch.ones(3)
    release(gone)
    cases = [
        ({"size": -1}, ValueError, "negative"),
        ({"size": 2**62}, ValueError, "b has the shape"),
        ({"size": 2**64}, OverflowError, "too"),
        ({"size": 2**60, "b": doubles(1).expand(2**60)}, ValueError, "b: "),
        ({"rows": torch.tensor([0, 1])}, ValueError, "differ in length"),
        ({"rows": torch.tensor([0, 0, 1, 2, 2, 3])}, ValueError, "3 is out of range"),
        ({"columns": torch.tensor([0, -1, 1, 0, 2, 2])}, ValueError, "-1 is out of range"),
        ({"rows": torch.zeros(2, 3).long()}, ValueError, "rows must be a vector"),
        ({"values": torch.ones(6)}, ValueError, "values: .* not Float"),
        ({"values": doubles(1, 1, 1, 1, 1, 0)}, ValueError, "singular"),
        ({"values": doubles(0, 0, 0, 0, 0, 0)}, ValueError, "singular"),
        ({"rows": torch.tensor([0, 0, 0, 2, 2, 2])}, ValueError, "singular"),
        ({"b": doubles(1, 2, float("nan"))}, ValueError, "not finite"),
        ({"b": doubles(1, 2, 3).to("meta")}, ValueError, "meta"),
        ({"b": [1, 2, 3]}, TypeError, "torch.Tensor"),
        ({"b": gone}, ReleasedError, "was released"),
    ]
    levels = []
    for _ in range(200):
        levels.append(resident())
        for changes, error, cause in cases:
            with arena() as block:
                with pytest.raises(error, match=cause):
                    solve(**system(**changes))
            assert block.stats.live_bytes == 0
    assert levels[-1] - levels[20] < 4 * MIB
