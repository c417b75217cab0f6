"""Random programs, against what the first release's executor made of them. benchmarks/executor.py records those."""

import json
from pathlib import Path

import pytest

from tests.lab.ptx.programs import outcome

RECORDED = [json.loads(line) for line in Path(__file__).with_name("recorded.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("number", range(len(RECORDED)))
def test_the_same_bits_and_counts(number):
    expected = dict(RECORDED[number])
    assert outcome(expected.pop("body")) == expected
