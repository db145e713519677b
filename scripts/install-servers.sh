#!/usr/bin/env bash
# Installs the servers that the tests run against, unless they are there: SeaweedFS,
# Azurite and Valkey into .servers, and OpenSSH and Samba from Debian. That takes root, and Debian
# also enables both as services, so use a container.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH="$PATH:/usr/sbin:$PWD/.servers/seaweedfs/bin:$PWD/.servers/azurite/node_modules/.bin"
PATH="$PATH:$PWD/.servers/valkey/bin"
has() { command -v "$1" > /dev/null; }

if ! has sshd || ! has smbd; then
    export DEBIAN_FRONTEND=noninteractive
    apt-get update -qq
    apt-get install -qq --yes --no-install-recommends openssh-server samba > /dev/null
fi
has weed || micromamba create --quiet --yes --prefix "$PWD/.servers/seaweedfs" -c conda-forge seaweedfs
has valkey-server ||
    micromamba create --quiet --yes --prefix "$PWD/.servers/valkey" -c conda-forge valkey-server
has azurite-blob ||
    npm install --prefix .servers/azurite --loglevel error --no-audit --no-fund azurite@3
