"""The start of a worker process, which serves its driver until that closes the channel."""

import contextlib
import os
import socket
from typing import Any

from headrace.engine.plan import Stage
from headrace.engine.workers import cuda, logs, stack_dump
from headrace.engine.workers.gpu_loans import Borrow, GiveBack, Loan, offering
from headrace.engine.workers.local import LocalWorker
from headrace.engine.workers.offload import Offloader
from headrace.engine.workers.serialized_stages import Parcel
from headrace.engine.workers.server import DriverConnection, JobRequest, Reply, Server, serve
from headrace.system.children import end_with_parent, pin
from headrace.transport.channel import Receiver, Sender
from headrace.transport.pickling import refer_to_received_classes


def main(settings: dict[str, Any]) -> None:
    end_with_parent(settings["parent"])
    pin(frozenset(settings["cpus"]))
    for descriptor in settings["descriptors"]:
        os.set_inheritable(descriptor, False)
    stacks, *ends = settings["descriptors"]
    stack_dump.answer_on(stacks)
    if settings["logging"]:
        logs.LogSender.present = logs.LogSender(ends.pop(), settings["logging"])
        logs.LogSender.present.take_over()
    refer_to_received_classes()
    with contextlib.suppress(EOFError, BrokenPipeError), contextlib.ExitStack() as stack:
        lanes = [
            DriverConnection(
                stack.enter_context(Sender(socket.socket(fileno=outbound), settings["capacity"], cloudpickle=True)),
                stack.enter_context(Receiver(socket.socket(fileno=inbound))),
                stack.enter_context(socket.socket(fileno=side)),
            )
            for inbound, outbound, side in zip(ends[::3], ends[1::3], ends[2::3], strict=True)
        ]
        if len(lanes) == 1:
            _work(lanes[0], skip=settings["skip"])
        else:
            from headrace.engine.gpus.main import own_gpu

            own_gpu(lanes, stacks, skip=settings["skip"])


def _work(link: DriverConnection, *, skip: bool) -> None:
    stages: dict[int, Stage] = {}
    worker = LocalWorker(stages, skip=skip, own_process=True)
    server = Server(stages, worker, skip=skip, offloader=Offloader(stages, link.sender))

    def borrow(_: str | None) -> int:
        cuda.stop_jax_preallocating()
        link.sender.send(Borrow(worker.busy_with))
        return int(link.receiver.recv())

    def answer(cpus: frozenset[int], request: Parcel | JobRequest) -> Reply:
        with offering(loan := Loan(borrow, lambda: link.sender.send(GiveBack())), to_all_threads=True):
            reply = server.answer(cpus, request)
        if loan.used:
            cuda.empty_cache()  # The function's variables outlived its block. Every worker would keep their memory.
        return reply

    while True:
        serve(link, answer)
