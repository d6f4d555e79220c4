"""`meter demo`: a simulated API, a week of invented history, and live traffic."""
