"""GPU slots, which `gpus=N` declares without a device. The last tests need a real one."""

import dataclasses
import os
import shutil
import signal
import subprocess
import threading
import time

import numpy as np
import pytest

import headrace as hr
from headrace.engine.workers.cuda import Packed
from headrace.system import gpus
from tests.filesets.stages import first_time, log, logged, most_at_once, save, span, wait_for

pytestmark = pytest.mark.filterwarnings("ignore:cpus=")


@pytest.fixture(autouse=True)
def _all_devices_visible(monkeypatch):
    monkeypatch.delenv(gpus.VISIBLE, raising=False)


def working(file, stage, seconds=0.01):
    def work(x):
        with span(file, stage=stage, device=os.environ.get("CUDA_VISIBLE_DEVICES")):
            time.sleep(seconds)
        return x

    return work


def meeting(file, others):
    """No item ends before so many others have begun."""

    def meet(x):
        log(file, device=os.environ.get("CUDA_VISIBLE_DEVICES"))
        wait_for(lambda: len(logged(file)) > others)
        return x

    return meet


def test_exclusive_stages_never_overlap_on_a_slot_and_each_slot_has_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv(gpus.VISIBLE, "5, GPU-abc,7")
    spans, built = tmp_path / "spans", tmp_path / "built"
    work = working(spans, "model")

    class Model:
        def __init__(self):
            log(built)
            wait_for(lambda: len(logged(built)) == 2)

        def __call__(self, x):
            return work(x)

    pipeline = hr.items(range(30)).map(working(spans, "first"), gpus=1).map(bytes).map(Model, gpus=1)
    assert pipeline.write_each(tmp_path / "out/{index}", save, gpus=2).done == 30
    for device in ("5", "GPU-abc"):
        here = [each for each in logged(spans) if each["device"] == device]
        assert (most_at_once(here), len({each["pid"] for each in here})) == (1, 1)
    assert (len(logged(spans)), most_at_once(logged(spans)), len(logged(built))) == (60, 2, 2)


def test_a_gpu_stage_works_beside_a_cpu_stage_even_with_one_cpu_and_lives_through_epochs(tmp_path):
    def on_gpu(x):
        if not first_time(tmp_path / "began"):
            wait_for((tmp_path / "computing").exists)
            (tmp_path / "seen").touch()
        return x, os.getpid()

    def on_cpu(pair):
        (tmp_path / "computing").touch()
        wait_for((tmp_path / "seen").exists)
        return pair

    pipeline = hr.items(range(5)).map(on_gpu, gpus=1).map(on_cpu, executor="process")
    with pipeline.loader(cpus=1, gpus=1) as loader:
        numbers, pids = zip(*loader, *loader, strict=True)
    assert (numbers, len(set(pids) - {os.getpid()})) == (2 * tuple(range(5)), 1)


def test_fractions_share_a_slot_up_to_its_size_and_no_instance_between_threads(tmp_path):
    spans, meet = tmp_path / "spans", meeting(tmp_path / "met", 1)

    class Half:
        def __init__(self):
            self.thread = threading.get_ident()

        def __call__(self, x):
            assert self.thread == threading.get_ident()
            return working(spans, "half")(meet(x))

    pipeline = hr.items(range(20)).map(Half, gpus=0.5).map(working(spans, "whole"), gpus=1)
    assert list(pipeline.loader(gpus=1)) == list(range(20))
    every = logged(spans)
    assert (most_at_once(every), len({each["pid"] for each in every})) == (2, 1)
    for whole in (each for each in every if each["stage"] == "whole"):
        assert sum(other["start"] < whole["stop"] and whole["start"] < other["stop"] for other in every) == 1


def test_after_running_out_of_memory_an_item_is_retried_alone_from_its_untouched_input(tmp_path):
    spans = tmp_path / "spans"

    def hungry(array):
        x, array[:] = int(array[0]), -1
        if x == 9 or (x % 4 == 1 and first_time(tmp_path / f"tried-{x}")):
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        with span(spans, x=x):
            time.sleep(0.02)
        return x

    loader = hr.items([np.full(10_000, x) for x in range(12)]).map(hungry, gpus=0.25).loader(gpus=1, on_error="skip")
    with pytest.warns(hr.HeadraceWarning, match="Skipped 1 item .*out of memory"), loader:
        assert list(loader) == [x for x in range(12) if x != 9]
    for retried in (each for each in logged(spans) if each["x"] in (1, 5)):
        assert (
            sum(other["start"] < retried["stop"] and retried["start"] < other["stop"] for other in logged(spans)) == 1
        )
    assert "hungry ran out of GPU memory" in str(loader.report())


@pytest.mark.filterwarnings("ignore::headrace.HeadraceWarning")
def test_an_item_that_ends_or_hangs_the_gpus_process_fails_alone():
    def fragile(x):
        time.sleep(0.01)
        return os.abort() if x == 3 else x

    pipeline = (
        hr.items(range(8)).map(fragile, gpus=0.5).map(lambda x: time.sleep(99) if x == 5 else x, gpus=1, timeout=1)
    )
    with pipeline.loader(gpus=1, on_error="skip") as loader:
        assert list(loader) == [0, 1, 2, 4, 6, 7]
    crash, late = loader.report().failures
    assert ("SIGABRT" in str(crash.error), crash.stage, isinstance(late.error, TimeoutError)) == (True, "fragile", True)


@pytest.mark.parametrize("executor", ["auto", "thread", "process"])
def test_a_block_takes_the_same_slot_as_a_stage(tmp_path, executor):
    spans = tmp_path / "spans"

    def unsplit(x):
        with hr.gpu() as index, hr.gpu() as again, span(spans, device=str(index), stage="block"):
            time.sleep(0.01)
        return x + index - again

    pipeline = hr.items(range(20)).map(unsplit, executor=executor).map(working(spans, "stage"), gpus=1)
    assert list(pipeline.loader(gpus=2, cpus=2)) == list(range(20))
    assert [most_at_once([each for each in logged(spans) if each["device"] == device]) for device in "01"] == [1, 1]
    assert unsplit(7) == 7  # Outside a run.


def test_a_worker_that_holds_the_gpu_leaves_its_cpu_to_another(tmp_path):
    def unsplit(x):
        (tmp_path / f"began-{x}").touch()
        with hr.gpu():
            wait_for(lambda: x != 3 or (tmp_path / "began-4").exists())
            time.sleep(0.05)
        return b""

    assert hr.items(range(6)).map(unsplit).write_each(tmp_path / "out/{index}", save, cpus=1, gpus=1).done == 6


def test_a_class_stage_may_refill_one_host_buffer(tmp_path):
    class Model:
        def __init__(self):
            self.staging = np.empty(1_000_000)

        def __call__(self, x):
            self.staging[:] = x
            return self.staging

    pipeline = hr.items(range(30)).map(Model, gpus=1).map(lambda array: b"%d %d" % (array.min(), array.max()))
    pipeline.write_each(tmp_path / "{index}", save, gpus=1, durable=False)
    assert [(tmp_path / str(x)).read_text() for x in range(30)] == [f"{x} {x}" for x in range(30)]


def test_a_killed_holder_frees_the_slot(tmp_path):
    def unsplit(x):
        with hr.gpu():
            if x == 2 and first_time(tmp_path / "died"):
                os.kill(os.getpid(), signal.SIGKILL)
        return x

    with pytest.warns(hr.HeadraceWarning, match="SIGKILL"):
        assert list(hr.items(range(9)).map(unsplit, executor="process").loader(gpus=1)) == list(range(9))


@pytest.mark.parametrize("arguments", [{"gpus": 1}, {"executor": "inline"}, {"executor": "process"}])
def test_with_no_gpu_the_error_says_what_to_do(monkeypatch, arguments):
    def unsplit(x):
        with hr.gpu():
            return x

    monkeypatch.setenv(gpus.VISIBLE, "-1")
    with pytest.raises(hr.UsageError, match=r"unsplit .*no GPU: CUDA_VISIBLE_DEVICES is '-1'.*pass gpus=1 to the run"):
        list(hr.items(range(3)).map(unsplit, **arguments).loader(on_error="skip"))


def test_declared_slots_never_show_a_hidden_device(monkeypatch):
    pipeline = hr.items(range(4)).map(lambda _: os.environ["CUDA_VISIBLE_DEVICES"], gpus=1)
    monkeypatch.setenv(gpus.VISIBLE, "")
    assert set(pipeline.loader(gpus=1)) == {""}
    monkeypatch.setenv(gpus.VISIBLE, "3")
    with pytest.warns(hr.HeadraceWarning, match="slots share"):
        assert set(pipeline.loader(gpus=2)) == {"3"}


def test_what_cannot_run_in_the_gpus_process_is_refused():
    lock = threading.Lock()
    for function, words in (
        (lambda x: lock, "function cannot be pickled"),
        (lambda x: (y for y in "a"), "result cannot"),
    ):
        with pytest.raises(hr.UsageError, match=f"owns its GPU, but its {words}"):
            list(hr.items([1]).map(function, gpus=1).loader(gpus=1))
    with pytest.raises(hr.UsageError, match="Give 1 for a device to itself"):
        hr.items([1]).map(abs, gpus=2)


DRIVER = """
#include <stddef.h>
int cuInit(int flags) { return 0; }
int cuDeviceGetCount(int *count) { *count = 2; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceTotalMem_v2(size_t *size, int device) { *size = (size_t)(device + 8) << 30; return 0; }
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="it builds a library with the driver's functions")
def test_devices_are_those_that_the_driver_reports(tmp_path, monkeypatch):
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", tmp_path / "libcuda.so.1"], input=DRIVER, text=True, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setenv(gpus.VISIBLE, "41,43,47")
    assert gpus.find_gpus() == [("41", 8 << 30), ("43", 9 << 30)]


@dataclasses.dataclass(slots=True)
class Cloud:
    points: object
    more: object


def test_device_tensors_are_found_inside_any_object_and_other_arrays_are_unharmed():
    torch = pytest.importorskip("torch")
    from headrace.transport.pickling import decode, encode

    class OnDevice(torch.Tensor):
        """Says that it is on a GPU, and cannot be pickled there."""

        is_cuda = True
        __reduce_ex__ = None

        def cpu(self):
            return self.as_subclass(torch.Tensor).clone()

    dates, strided = np.arange(9000).astype("M8[s]"), np.arange(90_000.0).reshape(300, 300).T[::2]
    tensor = torch.arange(9000.0).as_subclass(OnDevice)
    pieces, buffers, _, _ = encode(Packed.of(Cloud({"a": [(tensor,)]}, (dates, strided, tensor)), parked=False), True)
    cloud = decode(b"".join(pieces), [bytearray(buffer.tobytes()) for buffer in buffers])
    arrived = cloud.points["a"][0][0]
    assert (type(arrived), arrived is cloud.more[2], arrived.tolist()) == (torch.Tensor, True, list(range(9000)))
    assert (cloud.more[0] == dates).all()
    assert (cloud.more[1] == strided).all()


@pytest.fixture
def torch_on_gpu():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    return torch


def test_real_tensors_stay_on_the_device_for_a_gpu_stage_and_leave_it_for_a_cpu_stage(torch_on_gpu):
    torch = torch_on_gpu
    pipeline = hr.items(range(4)).flat_map(lambda x: [{"t": torch.full((9000,), x, device="cuda")}], gpus=1)
    pipeline = pipeline.map(lambda held: (held["t"].is_cuda, held["t"] + 1), gpus=0.5)
    assert [(was, tensor.is_cuda, int(tensor[0])) for was, tensor in pipeline] == [
        (True, False, x + 1) for x in range(4)
    ]


def test_real_items_that_fit_a_device_only_alone_all_finish(torch_on_gpu):
    torch = torch_on_gpu

    def hungry(x):
        held = torch.empty(int(0.6 * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device="cuda")
        time.sleep(0.2)
        return x + held.numel() * 0

    assert list(hr.items(range(6)).map(hungry, gpus=0.5)) == list(range(6))


def test_a_real_block_leaves_nothing_cached(torch_on_gpu):
    torch = torch_on_gpu

    def unsplit(_):
        with hr.gpu() as index:
            torch.ones(1 << 26, device=f"cuda:{index}").sum().item()
        return torch.cuda.memory_reserved(index)

    assert set(hr.items(range(6)).map(unsplit, executor="process").loader(cpus=2)) == {0}


@pytest.mark.filterwarnings("ignore::headrace.HeadraceWarning")
def test_a_real_error_that_breaks_the_context_fails_only_its_item(torch_on_gpu):
    torch = torch_on_gpu
    pipeline = hr.items([0, 99, 1]).map(lambda x: torch.arange(5).cuda()[torch.tensor([x]).cuda()], gpus=1)
    assert [int(each) for each in pipeline.loader(on_error="skip")] == [0, 1]
