"""Requests of the Open Inference Protocol, written by hand, and a client that sends any bytes."""

import http.client
import json

from prometheus_client.parser import text_string_to_metric_families

INFER = "/v2/models/model/infer"


def entry(name, data, datatype="INT64", shape=None):
    return {"name": name, "datatype": datatype, "shape": shape or [len(data)], "data": data}


def sparse(bags, prefix=""):
    """The inputs for {feature: [[ids of one example], ...]}."""
    inputs = []
    for name, lists in bags.items():
        inputs.append(entry(f"{prefix}{name}.values", [i for ids in lists for i in ids]))
        inputs.append(entry(f"{prefix}{name}.lengths", [len(ids) for ids in lists]))
    return inputs


def dense(name, tensor):
    datatype = "FP32" if tensor.is_floating_point() else "INT64"
    return entry(name, tensor.flatten().tolist(), datatype, list(tensor.shape))


def send(port, path, body=None, headers=None):
    """The status, and the reply's JSON or else its bytes. With a body, it is a POST."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    try:
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        is_json = response.headers["Content-Type"] == "application/json"
        return response.status, json.load(response) if is_json else response.read()
    finally:
        connection.close()


def samples(text):
    """Prometheus' text as {(name, *label values): number}."""
    families = text_string_to_metric_families(text.decode())
    return {
        (sample.name, *(sample.labels[key] for key in sorted(sample.labels))): sample.value
        for family in families
        for sample in family.samples
    }
