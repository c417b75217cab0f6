"""The runtime of the modules that `export` writes.

`export` joins these files into one, and drops their imports of each other. So no two may define the same name.
"""
