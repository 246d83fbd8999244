"""What the author of a plug-in implements: the protocols for formats, sources, steps and outputs, and `register`.

Each name is defined in the layer that uses it, and only exported here. Start with docs/extending.md. `testing` has a
conformance suite for each protocol.
"""

from headrace.datasets.sources import IndexedSource, StreamSource
from headrace.system.plugins import register

__all__ = [
    "IndexedSource",
    "StreamSource",
    "register",
]
