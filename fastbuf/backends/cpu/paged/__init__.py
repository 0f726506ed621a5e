"""Buffers with frames that lie in pages of their own: compressed ones, and those of channels-last stacks.

To the ring, the pool and the heads, such a leaf is a stack of `FrameRef`s. So every read first runs the usual
kernels, and then turns the references that they gathered into pixels.
"""
