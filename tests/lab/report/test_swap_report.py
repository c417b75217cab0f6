"""Tests that the report on a swap hides no bad news about a replacement."""

from lab.model.counts import Counts
from lab.report import compose
from lab.report.capture_verdicts import capture_verdicts
from lab.report.document import Bullets, Table
from lab.report.swap_table import swap_table
from tests.lab.report.stored_rows import captured_run
from tests.support import results_of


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


def test_many_declined_launches_do_not_crowd_the_table_out_of_a_short_summary():
    original, swapped = captured_run(), captured_run()
    swapped.variant = "fast"
    swapped.capture.swapped = ["k0"]
    swapped.remarks = [f"'member_{n}' declined 1 of the launches of 'k{n}'." for n in range(18)]
    results = results_of([original, swapped])

    def notes(blocks):
        return [note for block in blocks if isinstance(block, Bullets) for note in block.items]

    assert notes(compose.summary(results)) == swapped.remarks
    short = compose.summary(results, lambda blocks: len(notes(blocks)) <= 5)
    assert any(isinstance(block, Table) for block in short)
    assert "14 more notes" in notes(short)[-1]
