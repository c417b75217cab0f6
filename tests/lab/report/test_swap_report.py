"""Tests that the report on a swap hides no bad news about a replacement."""

from lab.model.counts import Counts
from lab.report.capture_verdicts import capture_verdicts
from lab.report.swap_table import swap_table
from tests.lab.report.stored_rows import captured_run


def test_a_replacement_that_costs_more_is_not_folded_into_the_rest():
    original, swapped = captured_run(kernels=4), captured_run(kernels=4)
    swapped.capture.swapped = list(swapped.counts)
    swapped.counts["k2"] = Counts(warp_instructions=20)
    names = [row[0] for row in swap_table(original, swapped, max_rows=1).rows]
    assert names == ["k0", "k2", "2 more replaced", "other kernels", "whole program"]


def test_the_fault_of_a_replacement_comes_before_those_of_the_program():
    original, swapped = captured_run(), captured_run()
    original.capture.kernels[0].status = swapped.status = "wrong"
    original.capture.kernels[0].reason = "It has a race."
    swapped.reason = "It is off."
    reasons = [verdict.reason for verdict in capture_verdicts([original, swapped])]
    assert reasons == ["It is off.", "In the original program: It has a race."]
