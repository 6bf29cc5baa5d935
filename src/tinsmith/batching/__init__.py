"""From a pass's segments to what a decoder computes, for every backend. NumPy only.

`planner` deals a pass to ranks and cuts it into micro-batches. `packed` lays a micro-batch out as rows.
"""
