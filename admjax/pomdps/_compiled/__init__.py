"""The search that `solve` runs on traced input: both bounds on a set of beliefs of fixed size.

`search.py` has the loop. Each round, `endless.py` or `horizon.py` works out the bounds that the
stored beliefs give, and `growth.py` stores more of them where the bounds differ most.
"""
