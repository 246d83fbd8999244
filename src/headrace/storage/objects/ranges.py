"""How one source's ranges are read: from a local copy, from what was fetched ahead, or by requests."""

from collections.abc import Sequence

from headrace.storage.objects.mirror import Mirror
from headrace.storage.objects.prefetch import ReadAhead
from headrace.storage.objects.spans import RangeRead, fetch


class Ranges:
    def __init__(self, ahead: ReadAhead | None = None) -> None:
        self.ahead = ahead
        self.mirror: Mirror | None = None

    def read(self, reads: Sequence[RangeRead]) -> None:
        if self.mirror:
            self.mirror.read(reads)
        elif self.ahead:
            if unforeseen := [rest for read in reads for rest in self.ahead.read(read)]:
                fetch(unforeseen)
        else:
            fetch(reads)
