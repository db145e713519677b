"""What TorchRec's constructors put in the state of a managed-collision module."""

import torch
from torch import nn

from rowdelta.private import require, torchrec_modules


def make_empty(module: nn.Module, unowned: int) -> None:
    """Initialize the memory of an unsharded module that was made on the meta device."""
    if not torchrec_modules.is_mch(module):
        torchrec_modules.hash_identities(module).fill_(unowned)
        for name in ("_hash_zch_metadata", "_hash_zch_runtime_meta"):  # it need not have these
            if getattr(module, name, None) is not None:
                require(module, name).zero_()
        return
    raw_ids, rows = torchrec_modules.mch_entries(module)
    raw_ids.fill_(unowned)
    torch.arange(len(rows), out=rows, device=rows.device)
    for statistic in torchrec_modules.mch_statistics(module):
        statistic.zero_()
    require(module, "_current_iter_tensor").zero_()
    segments = require(module, "_output_segments_tensor")
    segments.fill_(-1)
    segments[0], segments[1] = 0, len(rows)
