"""`format="torch"` and `device=` reach into any container. The meta device stands in for a GPU."""

import gc
import weakref

import numpy as np
import pytest

import headrace as hr
from tests.datasets.containers import CONTAINERS, RECORDS, Frozen, Plain

torch = pytest.importorskip("torch")


def loaded(value, **options):
    (given,) = hr.items([0]).map(lambda _: value, executor="inline").loader(format="torch", **options)
    return given


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_tensor_reaches_the_device_in_a_copy_of_its_container(kind):
    put, get = CONTAINERS[kind]
    original = put(torch.ones(3, dtype=torch.int16))
    given = loaded(original, device="meta")
    assert (type(given), get(given).device.type, get(given).dtype) == (type(original), "meta", torch.int16)
    assert get(original).device.type == "cpu"


@pytest.mark.parametrize("kind", RECORDS)
def test_an_array_becomes_a_tensor_in_any_record(kind):
    put, get = RECORDS[kind]
    assert torch.equal(get(loaded(put(np.arange(3.0)))), torch.arange(3.0, dtype=torch.float64))


def test_the_arrays_inside_another_librarys_object_stay_arrays():
    assert type(loaded(Plain(np.arange(3)), device="meta").value) is np.ndarray


def test_a_packed_sequence_keeps_its_batch_sizes_on_the_host_and_a_model_stays_where_it_is():
    packed, model = torch.nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)]), torch.nn.Linear(1, 1)
    packed, model = loaded((packed, model), device="meta")
    assert (packed.data.device.type, packed.batch_sizes.tolist(), model.weight.device.type) == (
        "meta",
        [2, 2, 1],
        "cpu",
    )


def test_a_batch_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        pipeline = hr.items([0]).map(lambda _: Frozen("name", torch.ones(3)), executor="inline")
        (given,) = pipeline.loader(format="torch", device="meta")
        tensor = weakref.ref(given.value)
        del given
        assert tensor() is None
    finally:
        gc.enable()
