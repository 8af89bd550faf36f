"""This module gives one name to what Gluon has renamed. It needs Triton 3.6 or later."""

from triton.experimental.gluon import language as gl

sync_warps = gl.barrier if hasattr(gl, "barrier") else gl.thread_barrier
