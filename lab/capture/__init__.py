"""Runs an unmodified Warp program, and watches its launches.

`run` starts the program in a process of its own, at `child`. There `driver` takes the place of Warp's native library,
so Warp's own Python takes the path that it does on a GPU. `graphs` records and replays its graphs, and `session` hands
each launch to a machine (`simulated` or `gpu`), adds it to the `tally`, and lets the `keeper` save some. `extract`
makes a family of those, and `swap` runs a variant of one in its kernel's place.
"""
