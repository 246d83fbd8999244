"""What can go wrong on a channel, worded once for every transport."""

from headrace.errors import HeadraceError
from headrace.units import format_size


class ChannelError(HeadraceError):
    """A channel that cannot be set up, or that the system refuses more memory."""


class MessageError(ChannelError):
    """One message cannot be pickled or unpickled. The channel stays usable, and the reason is the `__cause__`."""


class EndOfChannel(EOFError):
    """The sender closed the channel, and every message has been received."""


def sender_ended(*, cleanly: bool) -> EOFError:
    if cleanly:
        return EndOfChannel("The sender closed the channel, and every message has been received.")
    return EOFError(
        "The sender is gone and did not close the channel, so messages may be missing. "
        "Its process was killed, failed, or ended without calling close()."
    )


def receiver_ended(*, cleanly: bool | None) -> BrokenPipeError:
    """Return the error for a receiver that is gone. `cleanly` is None where the transport cannot tell."""
    if cleanly:
        return BrokenPipeError("The receiver closed the channel.")
    if cleanly is None:
        return BrokenPipeError("The receiver closed the channel, or is gone.")
    return BrokenPipeError(
        "The receiver is gone and did not close the channel. Its process was killed, failed, or ended."
    )


def no_room(size: int, waiting: int, capacity: int) -> TimeoutError:
    return TimeoutError(
        f"No room in time for a message of {format_size(size)}: {format_size(waiting)} wait to be received, and the "
        f"capacity is {format_size(capacity)}. Nothing was sent."
    )


def no_message() -> TimeoutError:
    return TimeoutError("No message arrived in time.")


def torn() -> ChannelError:
    return ChannelError("An interrupt cut a message short on this socket, which cannot carry on. Make a new channel.")


def no_memory(size: int, error: OSError) -> ChannelError:
    return ChannelError(
        f"The system refused {format_size(size)} more of shared memory ({error}). "
        "Drop or copy some of the received arrays, or raise the limit on memory or address space (`ulimit -v`)."
    )
