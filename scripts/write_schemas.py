"""Write the JSON Schemas under ir/ from the classes that rowdelta stores."""

import json
from pathlib import Path

import msgspec

from rowdelta.ir.aoti.package import CompiledSpec
from rowdelta.ir.pt2.manifest import Manifest
from rowdelta.log.format.codec import FileHeader
from rowdelta.log.format.records import Commit
from rowdelta.log.read.channels import ChannelPointer
from rowdelta.row_store.layout import StoreGeneration
from rowdelta.specs import CollectionSpec

IR = Path(__file__).resolve().parent.parent / "ir"
DOCUMENTS = {
    "description": CollectionSpec,
    "manifest": Manifest,
    "compiled": CompiledSpec,
    "commit": Commit,
    "channel": ChannelPointer,
    "data-file": FileHeader,
    "row-store": StoreGeneration,
}


def schema_of(cls: type) -> dict:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(cls)}


if __name__ == "__main__":
    for name, cls in DOCUMENTS.items():
        (IR / f"{name}.schema.json").write_text(json.dumps(schema_of(cls), indent=2) + "\n")
