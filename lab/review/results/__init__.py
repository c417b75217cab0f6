"""Decides whether two revisions of a program compute the same results, and finds the kernel that is to blame if not.

`tracer` records a summary of every array that each launch writes, and `alignment` pairs the arrays of two such traces.
It does so at the `anchors`, which are the same work in both, and elsewhere by the `links` between their arrays.
`differences` judges one pair against the noise: how far the base moves if only rounding and thread order change.
`blame` follows the differences through the program, back to their cause, and `outcome` says which of them matter.
`loops` tells whether rounding explains another number of passes of a loop.
`replay` covers launches at which a chaotic program has drifted too far for that.
"""
