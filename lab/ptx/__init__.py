"""Executes PTX on the host, counts what it does, and finds its hazards.

`inline` and `flow` turn a kernel into ordered basic blocks. `translate` turns each instruction into a few simple ops,
by the rules in `integers`, `floats`, `access` and `collectives`. `launch` hands those to the interpreter in `engine/`,
which is C++, and `findings` and `counts` read what its observers saw.
"""
