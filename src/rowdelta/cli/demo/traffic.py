"""The demo's client: it sends one request again and again, and times the replies.

It is run by its path, so that it starts without importing torch. Standard input gives the request
on one line, and its end stops the client, which then prints what it has seen as JSON.
"""

import http.client
import json
import select
import sys
import time

_PAUSE_SECONDS = 0.002


def send(port: int, path: str) -> None:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    body = sys.stdin.buffer.readline()
    latencies, seqs, failures = [], set(), 0
    is_stopping = False
    while not is_stopping:
        started = time.perf_counter()
        connection.request("POST", path, body)
        response = connection.getresponse()
        reply = response.read()
        if response.status == http.HTTPStatus.OK:
            latencies.append(time.perf_counter() - started)
            seqs.add(json.loads(reply)["parameters"]["seq"])
        else:
            failures += 1
        is_stopping = bool(select.select([sys.stdin], [], [], _PAUSE_SECONDS)[0])
    print(json.dumps({"latencies": latencies, "positions": len(seqs), "failures": failures}))


if __name__ == "__main__":
    try:
        send(int(sys.argv[1]), sys.argv[2])
    except KeyboardInterrupt:
        sys.exit(130)
