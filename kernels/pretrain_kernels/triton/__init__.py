"""Triton versions of the operations around the matmuls. Importing any of them needs Triton.

All compute in fp32, whatever they load and store, and address rows with 64 bits. Sizes that bound a
loop are compile-time constants: a run has few of them, and Triton's interpreter needs it.
"""
