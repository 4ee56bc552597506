"""Triton twins of the operations around the matrix products. Importing any of them needs Triton.

All compute in fp32, whatever they load and store, and take a row's address in 64 bits. Sizes that bound a
loop are compile-time constants: a run has few of them, and Triton's interpreter needs it.
"""
