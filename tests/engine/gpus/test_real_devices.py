"""What only a real GPU can show, under torch, CuPy and JAX. Each test skips where its library finds none."""

import json
import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import headrace as hr
from tests.datasets.containers import CONTAINERS

pytestmark = pytest.mark.filterwarnings("ignore:cpus=")

LARGE = 1 << 26  # Elements: far more than a library keeps for itself.


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("torch finds no GPU")
    return torch


@pytest.fixture
def cupy():
    cupy = pytest.importorskip("cupy")
    if not cupy.cuda.is_available():
        pytest.skip("CuPy finds no GPU")
    return cupy


def printed_by(tmp_path, code):
    """Run the script in a new interpreter, which has imported no GPU library, and return the JSON that it printed."""
    (tmp_path / "script.py").write_text(textwrap.dedent(code))
    variables = {name: value for name, value in os.environ.items() if not name.startswith("XLA_PYTHON_CLIENT_")}
    result = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, env=variables)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("kind", CONTAINERS)
def test_tensors_reach_the_gpu_with_their_values_in_any_container(torch, kind):
    put, get = CONTAINERS[kind]
    pipeline = hr.items(range(8)).map(lambda x: put(torch.full((9000,), x, dtype=torch.bfloat16)), executor="inline")
    given = [get(each) for each in pipeline.loader(format="torch", device="cuda")]
    assert {(each.device.type, each.dtype) for each in given} == {("cuda", torch.bfloat16)}
    assert [each.unique().tolist() for each in given] == [[x] for x in range(8)]


def test_packed_sparse_and_expanded_tensors_reach_the_gpu(torch):
    def unusual(_):
        packed = torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)])
        return packed, torch.eye(3).to_sparse(), torch.arange(3).expand(2, 3), torch.ones(2, device="cuda")

    ((packed, *tensors),) = hr.items([0]).map(unusual, executor="inline").loader(format="torch", device="cuda")
    assert (packed.data.is_cuda, packed.batch_sizes.is_cuda, packed.data.sum().item()) == (True, False, 5)
    assert [(each.is_cuda, each.to_dense().sum().item()) for each in tensors] == [(True, 3), (True, 6), (True, 2)]


def test_a_slow_step_never_sees_the_next_batch_in_its_tensors(torch):
    put, get = CONTAINERS["nested"]
    pipeline = hr.items(range(40)).map(lambda x: put(np.full(1 << 20, x, np.float32)))
    square, means = torch.ones(4096, 4096, device="cuda"), []
    for batch in pipeline.loader(format="torch", device="cuda"):
        for _ in range(4):
            square @ square  # The device falls behind the loop, which drops each batch before it has been read.
        means.append(get(batch).mean())
    assert torch.stack(means).tolist() == list(range(40))


@pytest.mark.parametrize("executor", ["thread", "process"])
def test_a_block_leaves_its_device_idle_with_nothing_in_cupys_pool(cupy, executor):
    def unsplit(x):
        with hr.gpu() as index:
            current = cupy.cuda.Device().id
            total = float(cupy.full(LARGE, x, cupy.float64).sum())
            cupy.fft.fft(cupy.ones(1_000_003, cupy.complex64))  # A prime length needs a work area.
            stream = cupy.cuda.Stream(non_blocking=True)
            with stream:
                cupy.ones(LARGE).cumsum()
        with hr.gpu(), cupy.cuda.Device(index):  # No other thread allocates meanwhile.
            return current == index, total, stream.done, cupy.get_default_memory_pool().total_bytes()

    given = list(hr.items(range(6)).map(unsplit, executor=executor).loader(cpus=2))
    assert given == [(True, x * LARGE, True, 0) for x in range(6)]


def test_arrays_that_outlive_a_block_are_freed_before_the_workers_next_job(cupy):
    def unsplit(_):
        with hr.gpu():
            cached = cupy.get_default_memory_pool().free_bytes()
            kept = cupy.ones(LARGE)
        return cached, kept.size

    loader = hr.items(range(1)).map(unsplit, executor="process").loader(cpus=1)
    with loader:
        assert [*loader, *loader] == [(0, LARGE)] * 2


def test_cupy_that_is_first_imported_within_a_block_is_freed_too(cupy, tmp_path):
    code = """
        import json
        import headrace as hr

        def unsplit(_):
            with hr.gpu() as index:
                import cupy
                with cupy.cuda.Device(index):
                    cupy.ones(1 << 26).sum().item()
            with cupy.cuda.Device(index):
                return cupy.get_default_memory_pool().total_bytes()

        if __name__ == "__main__":
            print(json.dumps(list(hr.items(range(4)).map(unsplit, executor="process").loader(cpus=2))))
    """
    assert printed_by(tmp_path, code) == [0] * 4


def test_a_block_frees_a_device_that_is_not_the_first(cupy):
    from headrace.engine.workers import cuda

    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("there is only one GPU")
    with cuda.using(1):
        assert cupy.ones(LARGE).device.id == 1
    assert cupy.cuda.Device().id == 0
    with cupy.cuda.Device(1):
        assert cupy.get_default_memory_pool().total_bytes() == 0


def test_a_block_on_a_slot_that_stands_for_no_device_still_runs(cupy):
    from headrace.engine.workers import cuda

    with cuda.using(cupy.cuda.runtime.getDeviceCount()):
        assert cupy.arange(4).sum().item() == 6


def test_cupy_arrays_stay_on_the_device_for_a_gpu_stage_and_leave_it_with_their_type(cupy):
    pipeline = hr.items(range(4)).flat_map(lambda x: [{"a": cupy.full(9000, x, cupy.int16)}], gpus=1)
    pipeline = pipeline.map(lambda held: (isinstance(held["a"], cupy.ndarray), held["a"] + 1), gpus=0.5)
    given = [(was, type(array), array.dtype, int(array[0])) for was, array in pipeline]
    assert given == [(True, np.ndarray, np.int16, x + 1) for x in range(4)]


JAX = """
    import json
    import headrace as hr

    def staged(x):
        import jax.numpy as jnp
        return jnp.full(9000, x, jnp.int16)

    def unsplit(x):
        import jax, jax.numpy as jnp
        with hr.gpu() as index, jax.default_device(jax.devices("gpu")[index]):
            return float(jnp.full(1 << 26, x, jnp.float32).max())

    if __name__ == "__main__":
        arrays = [(type(a).__name__, str(a.dtype), int(a[0])) for a in hr.items(range(3)).map(staged, gpus=1)]
        print(json.dumps([arrays, list(hr.items(range(8)).map(unsplit, executor="process").loader(cpus=4))]))
"""


def test_jax_arrays_leave_the_device_and_jax_workers_take_turns_on_it(tmp_path):
    pytest.importorskip("jax")
    if printed_by(tmp_path, "import json, jax; print(json.dumps(jax.default_backend()))") != "gpu":
        pytest.skip("JAX finds no GPU")
    assert printed_by(tmp_path, JAX) == [[["ndarray", "int16", x] for x in range(3)], list(range(8))]
