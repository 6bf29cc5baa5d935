"""From a pass's segments to what a decoder computes, for every backend. NumPy only.

`prefixes` finds what a tenant's datums have in common. `planner` deals a pass to ranks and cuts it into micro-batches.
`packed` lays a micro-batch out as rows, which form a `forest` if prefixes are shared. `chunks` takes the rows to the
output layer.
"""
