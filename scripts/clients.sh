#!/usr/bin/env bash
# Installs into .tools/clients the Go and Python clients that read from the Kafka listener in
# integration/kafka. The test also uses kcat, which comes from the system's packages.
set -euo pipefail
cd "$(dirname "$0")/.."
to=$PWD/.tools/clients

go -C integration/clients build -o "$to/go-clients" .
python3 -m venv "$to/python"
"$to/python/bin/pip" install --quiet --disable-pip-version-check --requirement integration/clients/requirements.txt
