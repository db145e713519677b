"""What the fork server does once, and each of its children would otherwise do for itself."""

import numba
import torch.distributed.optim  # noqa: F401  (it compiles its optimizers with TorchScript)

numba.njit(lambda: None)()  # Numba sets itself up at its first kernel
