"""Cheaper steps. Every fast path is checked against the plain one, and dropped if it differs.

`fast_copy.py` builds a frozen, channels-last copy of the model, which shares the weights' memory
where it can. Its batch norms are folded, and its last layer computes only the chosen channels. On
x86, the weights of 1×1 convolutions and of linear layers over tokens are packed for oneDNN once, at
the cost of two more copies of them.

Batches aren't shrunk to fit the cache, since a step's fixed costs outweigh that. `torch.compile`
isn't used, since on a CPU it is slower than these kernels. Units aren't stopped early, since they
are still rising when their steps end.
"""
