"""Leaves that lie in pages: compressed frames, those of channels-last stacks, and values of varying length.

To the ring, the pool and the heads, such a leaf is a stack of `FrameRef`s. So every read first runs the usual
kernels, and then turns the references that they gathered into values.
"""
