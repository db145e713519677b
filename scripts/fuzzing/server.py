"""Requests to the server's decoders, in every encoding, alone and merged.

A request is a set of bags. Each way to send it must give the eager model's answer, as JSON by
feature does. Damaged, it must still give the same outcome in all encodings of the same layout.
"""

import json
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tritonclient.grpc import service_pb2

import rowdelta
from fuzzing import Case
from fuzzing.damage import damage_bytes, damage_json, damage_list
from fuzzing.requests import KEYS, ROWS, Pooler, Ranker, Request, example, one_of, varied_example
from rowdelta.serve import Request as NamedInputs
from rowdelta.serve.core.model import InferenceModel
from rowdelta.serve.errors import RequestError
from rowdelta.serve.grpc.messages import GrpcRequest
from rowdelta.serve.http.protocol import HttpRequest
from rowdelta.serve.settings import RequestLimits
from rowdelta.serve.signature.datatypes import DATATYPES
from rowdelta.serve.signature.request import HEADER_LENGTH, InferRequest

LIMITS = RequestLimits(1 << 20, 64, 1000, 1, 1 << 20, 1, 1)
Bags = dict[str, list[list[tuple[int, float]]]]  # for each key and example, ids and their weights
Encoded = tuple[str, bytes, int | None]  # the encoding, the bytes, and the length of their JSON


def draw_bags(rng: random.Random, size: int) -> Bags:
    keys = [*KEYS, *rng.sample(["x", "y"], rng.randint(0, 2))]
    rng.shuffle(keys)

    def bag() -> list[tuple[int, float]]:
        return [(rng.randrange(ROWS), rng.random()) for _ in range(rng.choice([0, 1, 1, 3]))]

    return {key: [bag() for _ in range(size)] for key in keys}


def flat(bags: list[list[tuple[int, float]]]) -> dict[str, list[Any]]:
    pairs = [pair for bag in bags for pair in bag]
    values, weights = [row for row, _ in pairs], [weight for _, weight in pairs]
    return {"values": values, "weights": weights, "lengths": list(map(len, bags))}


def eager_answer(model: torch.nn.Module, bags: Bags) -> np.ndarray:
    fields = flat([bag for key in KEYS for bag in bags[key]])
    return model(Request(list(KEYS), **fields, offsets=None).features()).detach().numpy()


def lay_out(bags: Bags, rng: random.Random) -> tuple[dict[str, list[Any]], dict[str, Any]]:
    """Return the named lists and the parameters of a request: by feature, or packed."""
    parameters: dict[str, Any] = {"broadcast": True}
    if rng.random() < 0.5:
        fields = {key: flat(its_bags) for key, its_bags in bags.items()}
        return {
            f"{key}.{name}": fields[key][name] for key in bags for name in fields[key]
        }, parameters
    if rng.random() < 0.5:
        bags = {key: bags[key] for key in KEYS}
    else:
        parameters["features.keys"] = json.dumps(list(bags))
    packed = flat([bag for its_bags in bags.values() for bag in its_bags])
    packed["stride_per_key"] = list(map(len, bags.values()))
    return {f"features.{name}": items for name, items in packed.items()}, parameters


def encodings(lists: dict[str, list[Any]], parameters: dict[str, Any]) -> list[Encoded]:
    arrays = {
        name: np.array(items, np.float32 if name.endswith("weights") else np.int64)
        for name, items in lists.items()
    }
    described = [
        {"name": name, "datatype": DATATYPES[array.dtype], "shape": array.shape}
        for name, array in arrays.items()
    ]
    inputs = [entry | {"data": lists[entry["name"]]} for entry in described]
    text = json.dumps({"inputs": inputs, "parameters": parameters}).encode()
    body, headers = NamedInputs(arrays, parameters).to_http()

    typed = {
        key: {"bool_param" if isinstance(value, bool) else "string_param": value}
        for key, value in parameters.items()
    }
    raw = service_pb2.ModelInferRequest(inputs=described, parameters=typed)
    raw.raw_input_contents.extend(array.tobytes() for array in arrays.values())
    listed = service_pb2.ModelInferRequest(parameters=typed)
    for entry in described:
        contents = {f"{entry['datatype'].lower()}_contents": lists[entry["name"]]}
        listed.inputs.add(**entry, contents=contents)
    over_grpc = [("grpc", message.SerializeToString(), None) for message in (raw, listed)]
    return [("json", text, len(text)), ("binary", body, int(headers[HEADER_LENGTH])), *over_grpc]


def decode(encoding: str, data: bytes, length: int | None) -> InferRequest:
    if encoding == "grpc":
        return GrpcRequest(data, LIMITS.max_body).for_core
    return HttpRequest(data[:length], LIMITS.max_body).with_body(data)


def answers(served: InferenceModel, requests: list[Encoded]) -> list[np.ndarray | None]:
    """Run requests as the scheduler would. None stands for a refusal."""
    batches, results = {}, {}
    for place, request in enumerate(requests):
        try:
            batches[place] = served.served.signature.read(decode(*request), LIMITS)
        except RequestError:
            continue
    mergeable = {place: batch for place, batch in batches.items() if batch.size}
    if len(mergeable) > 1:
        results = dict(zip(mergeable, served.run(list(mergeable.values()))[0], strict=True))
    for place, batch in batches.items():
        try:
            results[place] = results.get(place) or served.run([batch])[0][0]
        except RequestError:
            results[place] = None
    return [(results.get(place) or {}).get("output") for place in range(len(requests))]


def damaged_bytes(request: Encoded, rng: random.Random) -> Encoded:
    encoding, data, length = request
    if encoding == "json":
        data = damage_json(data, rng).encode() if rng.random() < 0.7 else damage_bytes(data, rng)
        return encoding, data, len(data)
    return encoding, damage_bytes(data, rng), length


def server_case(model: torch.nn.Module, served: InferenceModel) -> Case:
    def sound_request(rng: random.Random) -> tuple[Encoded, np.ndarray]:
        size = rng.choice([1, 2, 5])
        bags = draw_bags(rng, size)
        single = {key: bags[key][:1] for key in rng.sample(KEYS, rng.randint(0, 1))}
        expected = eager_answer(model, bags | {key: bag * size for key, bag in single.items()})
        return rng.choice(encodings(*lay_out(bags | single, rng))), expected

    def case(rng: random.Random) -> str:
        lists, parameters = lay_out(draw_bags(rng, rng.choice([1, 2, 5])), rng)
        damage_list(rng.choice(list(lists.values())), rng)
        suspects = encodings(lists, parameters)
        first, *others = [answers(served, [suspect])[0] for suspect in suspects]
        for other in others:
            np.testing.assert_array_equal(other, first)

        sound = [sound_request(rng) for _ in range(3)]
        requests = [sound[0][0], rng.choice(suspects), sound[1][0]]
        requests += [damaged_bytes(sound_request(rng)[0], rng), sound[2][0]]
        merged = answers(served, requests)
        for got, (_, expected) in zip(merged[::2], sound, strict=True):
            np.testing.assert_allclose(got, expected, atol=1e-5)
        assert (merged[1] is None) == (first is None), "merging has changed a refusal"
        assert served.served.merger.refusal is None
        return "refused" if first is None else "answered"

    return case


def server(folder: Path) -> Case:
    """A program that takes a plain batch, and one that takes a batch size for each feature."""
    cases = []
    for model, features in [(Ranker(), example()), (Pooler(), varied_example())]:
        log, program = folder / type(model).__name__, rowdelta.export(model, (features,))
        with rowdelta.Publisher(rowdelta.track(model), log, program=program) as publisher:
            publisher.publish()
        cases.append(server_case(model, InferenceModel(rowdelta.Replica.open(log), False)))
    return one_of(cases)
