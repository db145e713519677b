"""The private parts of TorchRec's jagged tensors. All of them hold from TorchRec 1.6 to 1.9."""

from torchrec import JaggedTensor, KeyedJaggedTensor

from rowdelta.private import require

# The tensors that a jagged tensor flattens to, in order, by the names of their accessors.
JAGGED_FIELDS: dict[type, list[str]] = {
    cls: [field.removeprefix("_") for field in require(cls, "_fields")]
    for cls in (JaggedTensor, KeyedJaggedTensor)
}
