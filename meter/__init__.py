"""meter: a relay for Anthropic's Messages API that puts every call on the books."""

__version__ = "0.1.0"
