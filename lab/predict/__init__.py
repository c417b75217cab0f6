"""A launch's time on a described GPU, from a sample of its blocks. docs/predicting.md states the model.

`sass` says what each PTX instruction becomes, `sample` which blocks are watched, and `work` what they ask of each unit.
`cache` follows L2 from one launch to the next, `launches` turns work into time, and `plans` adds that up.
"""
