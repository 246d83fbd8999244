"""The one ranking, on findings that are made up, and the list of causes against the manual's."""

import re

import pytest

from headrace.engine.causes import symptoms
from headrace.engine.causes.ranking import Finding, decide, rank
from headrace.engine.causes.symptoms import CpuUse
from headrace.engine.causes.verdict import Cause
from tests.support import ROOT

USE = CpuUse(1, 4)
UNDECIDED = Finding(symptoms.undecided(USE), None, 1, decisive=True)


def serial(share, **more):
    return Finding(symptoms.one_thread(share, USE), "f", share, decisive=True, from_cpu_count=True, **more)


def lock(share, decisive=True, **more):
    return Finding(symptoms.lock_contention(USE, 3, 30, 0), "f", share, decisive, **more)


def garbage(share, decisive=True):
    return Finding(symptoms.garbage_collection(share, 1), "f", share, decisive)


def causes(*findings):
    return [each.verdict.cause for each in rank([decide(0, 10, findings, UNDECIDED)])]


def test_the_most_specific_decisive_finding_leads_in_whatever_order_they_come():
    assert causes(garbage(0.9), lock(0.5)) == causes(lock(0.5), garbage(0.9)) == ["lock", "gc"]
    assert causes(garbage(0.4), lock(0.5, decisive=False)) == ["gc", "lock"]


def test_with_nothing_decisive_the_verdict_is_the_fallback_and_small_shares_are_left_out():
    assert causes(garbage(0.1, decisive=False), lock(0.3, decisive=False)) == ["unknown", "lock"]


def test_one_busy_thread_is_named_only_beside_a_cause_that_does_not_explain_it():
    assert (causes(serial(1), lock(0.6)), causes(serial(1), garbage(0.6))) == (["lock"], ["gc", "serial"])


def test_a_fault_comes_before_a_longer_serial_phase_and_its_gain_is_for_the_whole_job():
    phases = [decide(0, 6, [serial(1, speedup=4)], UNDECIDED), decide(6, 4, [lock(1, speedup=4)], UNDECIDED)]
    (first, share), (second, _) = rank(phases)
    assert (first.cause, share, second.cause) == ("lock", 0.4, "serial")
    assert first.speedup == pytest.approx(10 / (6 + 4 / 4), abs=0.01)
    assert first.evidence.startswith("From 6.0 s to 10.0 s: on average")


@pytest.mark.parametrize(("starts_once", "cause"), [(True, "gc"), (False, "startup")])
def test_a_long_start_leads_only_if_it_is_paid_again_and_again(starts_once, cause):
    start = Finding(symptoms.slow_start(6), None, 1, decisive=True)
    phases = [decide(0, 6, [start], UNDECIDED), decide(6, 4, [garbage(0.5)], UNDECIDED)]
    assert rank(phases, starts_once=starts_once)[0].verdict.cause == cause


def test_the_manual_lists_every_cause_and_no_other():
    listed = (ROOT / "docs" / "causes.md").read_text().partition("## The list")[2]
    assert re.findall(r"^\| `(\w+)` \|", listed, re.MULTILINE) == ["cause", *Cause]
