"""The calls into NVML, against a stand-in library with NVML's signatures: two GPUs, of which the second cannot say."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import headrace, python

STAND_IN = r"""
#include <stdio.h>
#define HANDLE 0x7f0000000000L  /* Too large for an int, as real handles are. */
typedef struct { unsigned long long total, free, used; } Memory;
typedef struct { unsigned gpu, memory; } Rates;
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) { *device = HANDLE + index; return index < 2 ? 0 : 4; }
int nvmlDeviceGetUUID(long device, char *text, unsigned size) {
    snprintf(text, size, "GPU-%ldabc", device - HANDLE);
    return 0;
}
int nvmlDeviceGetName(long device, char *text, unsigned size) { snprintf(text, size, "Stand-in"); return 0; }
int nvmlDeviceGetMemoryInfo(long device, Memory *memory) { *memory = (Memory){80000000000, 1, 2}; return 0; }
int nvmlDeviceGetUtilizationRates(long device, Rates *out) { *out = (Rates){30, 5}; return device == HANDLE ? 0 : 3; }
"""
RUN = """
import sys, time
from headrace.engine.reports.report import ReportRecorder as Recorder
from headrace.engine.trace import *
trace = Trace()
recorder = Recorder(trace)
trace.emit(Began(["network"], 2, 10**9, sys.argv[2:]))
trace.emit(Placed(0, "gpu", 3, "", 1, 1))
time.sleep(0.3)
for event in [JobEnded(0, [Timing(1, 0.3, 0)], 1, 0.3, 0)] * 3 + [TaskEnded(1)]:
    trace.emit(event)
recorder.stop()
recorder.report().save_trace(sys.argv[1])
print(recorder.report())
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the stand-in needs Linux and a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libnvidia-ml.so.1"]
    subprocess.run(command, input=STAND_IN, text=True, check=True)
    return {**os.environ, "LD_LIBRARY_PATH": str(folder)}


def test_a_report_says_how_idle_the_gpus_were(driver, tmp_path):
    text = python(RUN, tmp_path / "trace.json", "GPU-0a", "1", "MIG-unknown", env=driver)
    assert "GPU      idle for 70% of the time" in text
    assert "gpus=0.5" in text
    assert '"GPU: GPU 0","args":{"(share)":0.3' in (tmp_path / "trace.json").read_text().replace("0.29999", "0.3")


def test_doctor_lists_the_gpus_that_may_be_opened(driver, tmp_path):
    found = json.loads(headrace("doctor", tmp_path, "--json", "--seconds", 0, env=driver).stdout)["gpus"]
    assert [(each["index"], each["name"], each["memory"]) for each in found] == [
        (0, "Stand-in", 8e10),
        (1, "Stand-in", 8e10),
    ]
