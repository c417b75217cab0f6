"""Executes PTX on the host, in lockstep and vectorised over threads, and counts what it does.

Text goes through `parse`, `inline` and `flow` to ordered basic blocks, `translate` turns each instruction into a
NumPy closure by the tables in `integers`, `floats`, `access` and `collectives`, and `machine` schedules the blocks.
"""
