"""A Zarr store that is not in the default format, in object storage."""

import numpy as np
import zarr

import headrace as hr
from tests.recordings.made import noise, spikeglx


def test_zarr_2_with_events_is_written_read_and_known_to_its_job(s3, tmp_path):
    job, url = hr.recording(spikeglx(tmp_path, x := noise(500, 5))), f"{s3.url}/x.zarr"
    job.write(url, zarr_format=2, codec="gzip")
    np.testing.assert_array_equal(zarr.open_group(url, mode="r")["traces_seg0"][:], x[:, :-1])
    np.testing.assert_array_equal(hr.recording(url).read(), x[:, :-1])
    assert hr.recording(url).events() == job.events()
    assert job.write(url, zarr_format=2, codec="gzip").done == 0
