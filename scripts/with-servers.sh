#!/usr/bin/env bash
# Runs a command, such as scripts/test.sh, beside an S3 server. The tests start the other servers by
# themselves, and now fail if one is absent. Run scripts/install-servers.sh first.
set -euo pipefail
PATH="$PATH:$(cd "$(dirname "$0")/.." && pwd)/.servers/seaweedfs/bin"
export ROWDELTA_TEST_SERVERS=required

data="$(mktemp -d)"
cat > "$data/s3.json" << 'JSON'
{"identities": [{"name": "tests", "actions": ["Admin", "Read", "Write", "List"],
                 "credentials": [{"accessKey": "rowdelta", "secretKey": "rowdelta"}]}]}
JSON
# It sometimes spins on a core of its own accord, which must not slow the tests.
nice -n 19 weed server -dir="$data" -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.volumeSizeLimitMB=64 \
    -master.telemetry=false -volume.max=50 -s3 -s3.port=8333 -s3.config="$data/s3.json" \
    > "$data/weed.log" 2>&1 &
server=$!
trap 'kill -9 "$server"; rm -rf "$data"' EXIT
export ROWDELTA_TEST_S3=http://127.0.0.1:8333
curl --silent --output /dev/null --noproxy '*' --retry 60 --retry-delay 1 --retry-connrefused \
    "$ROWDELTA_TEST_S3" || { tail -n 30 "$data/weed.log"; exit 1; }

"$@"
