"""The metadata of recordings. A change may make a valid description of other samples, so each is read another way."""

import json
import shutil

import numpy as np
import probeinterface
import zarr

import headrace as hr
from tests.fuzz.harness import fresh, refusal, spoiling, target
from tests.fuzz.mutations import spoilt_bytes, spoilt_json, spoilt_text
from tests.recordings import acquisitions, made
from tests.support import ROOT

X = made.noise(120, 6)
OPTIONS = {"memory": "200MB", "cpus": 1, "progress": False}


def exercised(opened, folder, rng):
    """Its samples. What opens must also be described, selected from, written and opened again."""
    samples = opened.read(0, min(opened.samples, 1000), **OPTIONS)
    json.dumps(opened._metadata.to_json())
    if rng.random() < 0.2 and opened.samples <= 1000:
        with refusal(folder, "sidecar"):
            opened.select([opened.channels - 1]).write(out := fresh(folder / ".out") / "x", durable=False, **OPTIONS)
            np.testing.assert_array_equal(hr.recording(out).read(), samples[:, -1:])
    return samples


def assert_interleaved(opened, data, folder, rng):
    parts = [exercised(opened, folder, rng), *([opened.sync.read()] if opened.sync else [])]
    rows = np.hstack(parts)
    np.testing.assert_array_equal(np.sort(rows), np.sort(data.reshape(-1)[: rows.size].reshape(rows.shape)))


def described():
    positions = np.column_stack([np.zeros(6), np.arange(6) * 20])
    return hr.recording(X, rate=made.RATE).with_probe(positions)


def saved_by_spikeinterface(**options):
    from spikeinterface.core import NumpyRecording

    recording = NumpyRecording([X], made.RATE, t_starts=[2.0])
    recording.set_dummy_probe_from_locations(np.column_stack([np.zeros(6), np.arange(6) * 20]))
    recording.set_channel_gains(0.195)
    recording.set_property("area", list("aabbcc"))
    recording.save(progress_bar=False, verbose=False, **options)


@target(60)
def spikeglx(folder):
    auxiliary = {
        "~snsChanMap": "(0,0,1,5,1)" + "".join(f"(XA{n};{n}:{n})" for n in range(6)),
        "~imroTbl": None,
        **{f"{device}{name}": 5 for device in ("ni", "ob") for name in ("AiRangeMax", "SampRate")},
    }
    paths = [
        made.spikeglx(folder, X, saved=[0, 1, 2, 200, 383], catGTCmdline0="<CatGT -no_tshift>"),
        made.spikeglx(folder, X, "run_g0_t0.imec0.lf"),
        made.spikeglx(folder, X, "run_g0_t0.nidq", typeThis="nidq", snsMnMaXaDw="1,1,3,1", **auxiliary),
        made.spikeglx(folder, X, "run_g0_t0.obx0.obx", typeThis="obx", snsXaDwSy="4,1,1", **auxiliary),
    ]

    def case(rng):
        path = rng.choice(paths)
        with spoiling(path.with_suffix(".meta"), spoilt_text, rng), refusal(path.stem):
            assert_interleaved(hr.recording(path), X, folder, rng)

    return case


@target(60)
def open_ephys(folder):
    names = ["CH1", "CH2", "ADC1", "CH3", "CH4", "AP_SYNC"]
    inner = made.openephys(folder / "experiment1" / "recording1", {"Neuropix-PXI-100.ProbeA-AP": (30000, names, X)})
    np.save(numbers := next(inner.glob("continuous/*")) / "sample_numbers.npy", np.arange(len(X)))
    settings = folder / "settings.xml"
    settings.write_text('<SETTINGS><SIGNALCHAIN><PROCESSOR name="Neuropix-PXI"/></SIGNALCHAIN></SETTINGS>')
    for real in (ROOT.parent / "shared" / "samples" / "openephys").glob("*/settings.xml"):
        shutil.copyfile(real, settings)
    ways = [*[(inner / "structure.oebin", spoilt_json)] * 4, (numbers, spoilt_bytes), (settings, spoilt_text)]

    def case(rng):
        with spoiling(*rng.choice(ways), rng), refusal(folder, "continuous.dat"):
            assert_interleaved(hr.recording(folder), X, folder, rng)

    return case


@target(60)
def cbin(folder):
    import mtscomp

    X.tofile(raw := folder / "raw")
    path, index = folder / "x.cbin", folder / "x.ch"
    mtscomp.compress(raw, path, index, 30000, 6, X.dtype, chunk_duration=0.001, n_threads=1, quiet=True)
    sound = json.loads(index.read_text())

    def case(rng):
        way = rng.choice([(index, spoilt_json), (index, spoilt_json), (path, spoilt_bytes)])
        with spoiling(*way, rng), refusal(folder):
            samples = exercised(hr.recording(path), folder, rng)
            now = json.loads(index.read_text(errors="replace").lstrip("\ufeff"))
            if all(now[name] == sound[name] for name in ("do_time_diff", "do_spatial_diff", "chunk_order")):
                np.testing.assert_array_equal(samples.view(X.dtype), X)

    return case


@target(50)
def zarr_stores(folder):
    saved_by_spikeinterface(folder=folder / "theirs.zarr", format="zarr")
    attributes = {"sampling_frequency": made.RATE, "num_segments": 1}
    for version, options in ((2, {}), (3, {"shards": (100, 6)})):
        root = zarr.open_group(folder / f"{version}.zarr", zarr_format=version, attributes=attributes)
        root.create_array("traces_seg0", data=X, chunks=(50, 3), **options)
        root.create_array("channel_ids", data=np.arange(6))
    files = sorted(path for pattern in ("zarr.json", ".z*") for path in folder.rglob(pattern) if path.is_file())
    files += [path for path in files if path.parent.name == "traces_seg0" or path.parent.suffix == ".zarr"] * 2

    def case(rng):
        store = folder / (path := rng.choice(files)).relative_to(folder).parts[0]
        with spoiling(path, spoilt_json, rng), refusal(store.name):
            samples = exercised(hr.recording(store), folder, rng)
            theirs = zarr.open_array(store / "traces_seg0", mode="r")[:1000]
            np.testing.assert_array_equal(samples, theirs.astype(samples.dtype))

    return case


@target(30)
def spikeinterface_folder(folder):
    saved_by_spikeinterface(folder=(saved := folder / "saved"))
    files = [*sorted(saved.glob("*.json")), saved / "binary.json", *sorted(saved.glob("properties/*"))]

    def case(rng):
        from spikeinterface.core import read_binary_folder

        path = rng.choice(files)
        with spoiling(path, spoilt_json if path.suffix == ".json" else spoilt_bytes, rng), refusal(saved.name):
            samples = exercised(hr.recording(saved), folder, rng)
            theirs = read_binary_folder(saved).get_traces()[:1000]
            np.testing.assert_array_equal(samples, theirs.astype(samples.dtype))

    return case


@target(100)
def sidecars(folder):
    saved_by_spikeinterface(folder=folder / "saved")
    jobs = {"a.bin": hr.recording(folder / "saved"), "b": described(), "c.zarr": described(), "d.cbin": described()}
    files = {"a.bin": "a.bin.json", "b": "b/headrace.json", "c.zarr": "c.zarr/zarr.json", "d.cbin": "d.cbin.json"}
    for name, job in jobs.items():
        job.write(folder / name, durable=False, **OPTIONS)

    def spoil(content, rng):
        if "attributes" not in (document := json.loads(content)):
            return spoilt_json(content, rng)
        ours = spoilt_json(json.dumps(document["attributes"]["headrace"]).encode(), rng)
        document["attributes"]["headrace"] = "@"
        return json.dumps(document).encode().replace(b'"@"', ours)

    def case(rng):
        name = rng.choice(list(jobs))
        with spoiling(folder / files[name], spoil, rng):
            with refusal(name):
                np.testing.assert_array_equal(exercised(hr.recording(folder / name), folder, rng).view(X.dtype), X)
            with refusal(name):
                assert jobs[name].write(folder / name, **OPTIONS).done == 0

    return case


@target(40)
def probe_file(folder):
    probe = probeinterface.generate_linear_probe(6)
    probe.set_device_channel_indices(range(6))
    probeinterface.write_probeinterface(path := folder / "probe.json", probe)

    def case(rng):
        with spoiling(path, spoilt_json, rng), refusal("probe"):
            np.testing.assert_array_equal(exercised(hr.recording(X, rate=1).with_probe(path), folder, rng), X)

    return case


@target(80)
def sorters_maps(folder):
    import scipy.io

    columns = {"chanMap": list(range(6)), "xc": [0] * 6, "yc": [20 * n for n in range(6)], "kcoords": [0] * 6}
    (folder / "map.json").write_text(json.dumps(columns | {"n_chan": 6}))
    scipy.io.savemat(
        folder / "map.mat", {"chanMap": np.arange(1, 7), "xcoords": columns["xc"], "ycoords": columns["yc"]}
    )
    (folder / "map.prb").write_text(
        "n = 3\nchannel_groups = {}\nfor s in range(2):\n    c = list(range(n * s, n * s + n))\n"
        "    channel_groups[s] = dict(channels=c, geometry={k: (200 * s, 20.0 * k) for k in c})\n"
    )
    ways = [*[("map.json", spoilt_json), ("map.prb", spoilt_text)] * 15, ("map.mat", spoilt_bytes)]

    def case(rng):
        name, spoil = rng.choice(ways)
        with spoiling(folder / name, spoil, rng), refusal(name):
            placed = hr.recording(X, rate=1).with_probe(folder / name)
            np.testing.assert_array_equal(exercised(placed, folder, rng), X[:, [*map(int, placed.channel_ids)]])

    return case


@target(60)
def probes_own_tables(folder):
    """The tables of a .meta, and the signal chain, sample numbers and events of Open Ephys."""
    fields = acquisitions.meta_fields(acquisitions.unlisted(), range(5), unused=[1])
    path = acquisitions.write_spikeglx(folder / "spikeglx", fields, X)
    chain = [acquisitions.ChannelMap({"A": range(383, -1, -1)}), acquisitions.RecordNode(101, {"A": range(6, 384)})]
    session = acquisitions.OpenEphys({"A": acquisitions.neuropixels_2()}, chain)
    times = {"numbers": np.arange(len(X)), "seconds": np.arange(len(X)) / made.RATE, "edges": ([3, 9], [1, -1])}
    data = session.write(folder, 101, "A", np.tile(X[:, ::-1], 64), **times)
    ways = [(path, path.with_suffix(".meta"), spoilt_text), (data, data.parents[4] / "settings.xml", spoilt_text)] * 3
    ways += [(data, file, spoilt_bytes) for file in sorted(folder.rglob("*.npy"))]

    def case(rng):
        opened, file, spoil = rng.choice(ways)
        with spoiling(file, spoil, rng), refusal(folder, opened.stem):
            assert_interleaved(recording := hr.recording(opened), X, folder, rng)
            assert np.isfinite(recording.times()).all()
            if recording._source.events:
                assert all(0 <= at < recording.samples for at in recording.events()["sample"].to_pylist())

    return case


@target(60)
def npy(folder):
    np.save(path := folder / "x.npy", X)

    def case(rng):
        with spoiling(path, rng.choice([spoilt_bytes, spoilt_text]), rng), refusal(path.name):
            np.testing.assert_array_equal(exercised(hr.recording(path, rate=1), folder, rng), np.load(path))

    return case
