"""Usage in, charge lines out, in whole pico-dollars. The only I/O is loading the price table."""
