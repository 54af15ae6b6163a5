"""The figures on which verdicts turn, each with its reason. Under `run`, time is tensors born."""

from .. import _native as native

MIB = 1 << 20

# The least growth that is a leak, and the fewest rises. The extension decides when to look by them.
LEAK_BYTES, LEAK_PASSES = native.LEAK_BYTES, native.LEAK_PASSES
# The smallest autograd node takes about this much of malloc's heap.
NODE_BYTES = 400
# So does a tensor, apart from its elements: torch's objects, and our records and census of it.
WATCHED_TENSOR_BYTES = 900
TENSOR_BYTES = 600 + WATCHED_TENSOR_BYTES
# Preallocated slots are only filling while their mean size stays within this factor.
SLOT_GROWTH = 1.25
# Sizes that differ by less than this share are noise, such as batches of uneven length.
NOISE = 0.02

# The leak watch. A census cannot see all that set it off, such as a kernel's caches.
LEAST_SURVIVING_BYTES = LEAK_BYTES * 3 // 4
# Half of the least that the process has grown by between the two censuses of a climb.
LEAST_CLIMBED_BYTES = LEAK_BYTES * 3 // 8

# `run`. A group that gained members this often is a leak however small it is.
MANY_BIRTH_TIMES = 8
# The share of the run over which it must have grown. A step's activations pile up and go too, so
# what is gone by the end must have taken long.
SHARE_IF_ALIVE = 0.1
SHARE_IF_GONE = 0.4
# Growth has stopped once the program has gone on without it for this share of the time it took.
LONGEST_PAUSE = 2 / 3
# A pile hardly shrinks as its holder changes, so a group under this share of it is another group.
SAME_PILE = 0.9
# A buffer that has no more members than before is full, though their sizes vary down to this share.
FULL_BUFFER = 0.8
# A group that is no leak is listed from this size, if it went with `main()` or is not of tensors.
LEAST_LISTED_BYTES = 4 * MIB

# Censuses are a quarter of the run apart, so a long run takes few.
FIRST_BIRTHS = 4
SPACING = 1.25
# Censuses, bulletins and the supervisor's surveys may each take this long, and then this share of
# the run. Beyond that they are taken more rarely.
FREE_SECONDS = 1.0
MOST_SHARE = 0.015
WIDE_SPACING = 2

# The job. About as many moments as its chart can show, and the ended processes that are remembered.
MOST_MOMENTS = 256
MOST_ENDED = 256
# As it exits, torch touches more of its libraries. That is the peak only if it is this much higher.
EXIT_MARGIN = 1.03
# At this share of what the container allows, the report is written in case all of it is killed.
NEAR_THE_END = 0.95

# Advice must save this share of the peak, and as much as the smallest leak.
LEAST_SAVED_SHARE = 0.1
# An intermediate is gone within so many allocations. With this many slices, little is left of it.
LONGEST_INTERMEDIATE = 32
SLICES = 16
# A convolution's backward has two inputs and a result, and a copy of each in another layout.
OPERANDS = 5
# The pager's own threads and tables, and the tensors that are too small to move.
PAGING_SLACK = 16 * MIB
# The kernel maps more of a library the more of it is cached, so a rerun may have this much more.
LIBRARY_VARIATION = 0.25
# What a forked worker copies just by running Python.
COPIED_ANYWAY = 12 * MIB
