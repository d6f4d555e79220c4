#!/bin/sh
# Adds the stack's secrets to .env in the current folder, and changes none that is there.
set -eu

touch .env
chmod 600 .env
for name in METER_ADMIN_TOKEN POSTGRES_PASSWORD METER_READ_PASSWORD GRAFANA_PASSWORD; do
    if ! grep -Eq "^(export )?$name=[^[:space:]]" .env; then
        # An editor may have left the last line open.
        [ -z "$(tail -c 1 .env)" ] || echo >> .env
        echo "$name=$(od -An -N24 -tx1 /dev/urandom | tr -d ' \n')" >> .env
    fi
done
