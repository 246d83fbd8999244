"""Conformance suites: one for each protocol in `headrace.extend`, which every built-in passes.

Each suite is a function that takes an implementation, and raises `AssertionError` at the first promise that it breaks.
Call it from a test of your own. The suites need no test framework.
"""

from headrace.extend.testing.record_format import check_record_format
from headrace.extend.testing.signal_sources import check_signal_format, check_signal_source
from headrace.extend.testing.signal_step import check_estimator, check_signal_step
from headrace.extend.testing.sink import check_sink
from headrace.extend.testing.sources import check_indexed_source, check_stream_source

__all__ = [
    "check_estimator",
    "check_indexed_source",
    "check_record_format",
    "check_signal_format",
    "check_signal_source",
    "check_signal_step",
    "check_sink",
    "check_stream_source",
]
