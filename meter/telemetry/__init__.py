"""Prometheus metrics and OpenTelemetry spans, which follow the journal and never wait on SQL."""
