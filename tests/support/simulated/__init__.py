"""A simulated accelerator, ``"sim"``, which runs the GPU's code paths on a machine that has none.

Its tensors are plain ``torch.Tensor`` objects on torch's spare device type, PrivateUse1. Their
memory is the host's, and an op runs the CPU's kernel on it, so values and ``data_ptr()`` are real.

As on CUDA, ``.numpy()`` and mixed devices raise, backward runs on a thread of its own, new memory
holds garbage, and a non-blocking copy to the host has not arrived until the host waits for it.

Unlike CUDA, all streams are one, and there are no graphs, generators or compiled code. ``sim:1``
has no backward. An op counts as one launch, though CUDA needs several for a sort or a ``nonzero``,
and a ``_foreach`` op counts as one for each tensor.

Threads that index one parameter must do so under ``no_grad``, or they can deadlock. Autograd holds
the parameter's mutex while it asks the device for its stream, which here takes the GIL, and
``weight[0]`` holds the GIL while it waits for that mutex.
"""

import functools
import os


@functools.cache
def install():
    """Register the device. That changes ``torch.accelerator`` for good, in the whole process.

    Under ``TRITON_INTERPRET=1``, Triton's kernels take its tensors too.
    """
    from tests.support.simulated import dispatch, runtime, sparse

    runtime.register()
    dispatch.register()
    sparse.register()
    if os.environ.get("TRITON_INTERPRET") == "1":
        from tests.support.simulated import triton_kernels

        triton_kernels.register()
