"""Finding a race that Triton can compile into a pipelined loop on Hopper.

A product that goes on into the loop's next step reads its operands from shared memory meanwhile. So each needs one more
buffer than there are steps loaded ahead. Triton 3.6 and 3.7 leave that buffer out if the loop also uses the operand
for something else, such as a store. The next load then overwrites what the product still reads.
"""

import re

NAME = r"%[\w#]+"
BUFFERS = re.compile(rf"({NAME}) = ttg\.local_alloc +: \(\) -> !ttg\.memdesc<(\d+)x")
VIEW = re.compile(rf"({NAME}) = ttg\.memdesc_\w+ ({NAME})")
LOAD = re.compile(rf"async_copy_global_to_local {NAME}, ({NAME})|async_tma_copy_global_to_local .*?\] ({NAME})")
PRODUCT = re.compile(rf"ttng\.warp_group_dot ({NAME}), ({NAME})")
WAIT = re.compile(r"ttng\.warp_group_dot_wait .*pendings = (\d+)")


def overwritten_operands(ttgir):
    """The names of the operands that have no spare buffer, and are loaded again while a product reads them."""
    counts, allocation_of, loads, pending, found = {}, {}, {}, [], set()
    for line in ttgir.splitlines():
        if match := BUFFERS.search(line):
            name = allocation_of[match[1]] = match[1]
            counts[name], loads[name] = int(match[2]), 0
        elif match := VIEW.search(line):
            allocation_of[match[1]] = allocation_of.get(match[2])
        elif match := PRODUCT.search(line):
            pending.append({allocation_of.get(operand) for operand in match.groups()})
        elif match := WAIT.search(line):
            pending = pending[max(0, len(pending) - int(match[1])) :]
        elif (match := LOAD.search(line)) and (name := allocation_of.get(match[1] or match[2])):
            # All the earlier loads are those ahead of the loop.
            if loads[name] >= counts[name] and any(name in operands for operands in pending):
                found.add(name)
            loads[name] += 1
    return sorted(found)
