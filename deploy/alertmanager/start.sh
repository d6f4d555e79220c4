#!/bin/sh
# Runs the given Alertmanager command with its receiver filled in, since Alertmanager reads no variables.
set -eu

quoted() {
    printf "'%s'" "$(printf %s "$1" | sed "s/'/''/g")"
}

config=$(mktemp)
{
    cat "$(dirname "$0")/alertmanager.yml"
    if [ -n "${ALERT_WEBHOOK_URL:-}" ]; then
        cat <<END
    webhook_configs:
      - url: $(quoted "$ALERT_WEBHOOK_URL")
END
    fi
    if [ -n "${ALERT_SLACK_URL:-}" ]; then
        cat <<END
    slack_configs:
      - api_url: $(quoted "$ALERT_SLACK_URL")
        send_resolved: true
        text: "{{ range .Alerts }}{{ .Annotations.summary }}\\n{{ end }}"
END
    fi
} > "$config"

exec "$@" --config.file="$config"
