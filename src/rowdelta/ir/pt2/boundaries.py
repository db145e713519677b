"""Re-exports the parts of the manifest that describe module calls."""

from rowdelta.ir.pt2.manifest import Leaf, ModuleCall, graph_digest

__all__ = ["Leaf", "ModuleCall", "graph_digest"]
