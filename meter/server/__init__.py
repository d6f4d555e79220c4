"""`meter serve`: one supervisor over the taps, the bookkeeper and the admin port."""
