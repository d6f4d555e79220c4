"""The admin port: health, metrics, the query API and the page."""
