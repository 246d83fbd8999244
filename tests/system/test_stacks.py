"""Reading another thread's stack does that thread no harm."""

import gc
import sys
import threading
import traceback

import pytest

from headrace.system import stacks
from tests.support import python

pytestmark = pytest.mark.skipif(not stacks.readable(), reason="this Python's stacks cannot be read safely")


@pytest.mark.parametrize("collecting", [True, False])
def test_a_stack_is_the_one_that_the_thread_itself_sees(collecting):
    seen, held, arrived = [], threading.Lock(), threading.Lock()

    def wait():
        seen.extend(traceback.extract_stack()), arrived.release(), held.acquire()

    thread = threading.Thread(target=wait)
    arrived.acquire()
    with held:
        thread.start()
        arrived.acquire()
        (gc.enable if collecting else gc.disable)()
        try:
            found = stacks.stacks_of([thread.ident, -1])
            assert gc.isenabled() == collecting
        finally:
            gc.enable()
    thread.join()
    assert [(code.co_name, line) for code, line in found[thread.ident]] == [(f.name, f.lineno) for f in seen[::-1]]
    assert found[-1] == []


def test_a_thread_may_return_while_a_finalizer_has_given_up_the_gil():
    code = """if True:
        import gc, threading, time
        from headrace.system.stacks import stacks_of
        class Cycle:
            def __init__(self):
                self.itself = self
            def __del__(self):
                leave.set()
                thread.join()
        def dive(depth):
            return dive(depth - 1) if depth else (deep.set(), leave.wait())
        deep, leave = threading.Event(), threading.Event()
        thread = threading.Thread(target=dive, args=(900,), daemon=True)
        thread.start()
        deep.wait()
        gc.collect()
        gc.set_threshold(500)
        Cycle()
        print(sum(code.co_name == "dive" for code, _ in stacks_of([thread.ident])[thread.ident]))
        leave.set()
    """
    assert python(code) == "901\n"


@pytest.mark.skipif(sys.version_info < (3, 12), reason="earlier Pythons need collection off")
def test_an_audit_hook_never_finds_collection_off():
    code = """if True:
        import gc, sys
        from headrace.system.stacks import stacks_of
        sys.addaudithook(lambda event, _: event == "sys._current_frames" and print(gc.isenabled()))
        stacks_of([1])
    """
    assert python(code) == "True\n"


def test_collection_comes_back_when_an_audit_hook_refuses():
    code = """if True:
        import gc, sys
        from headrace.system.stacks import stacks_of
        sys.addaudithook(lambda event, _: event == "sys._current_frames" and 1 / 0)
        try:
            stacks_of([1])
        except ZeroDivisionError:
            print(gc.isenabled())
    """
    assert python(code) == "True\n"
