"""The journal, the bookkeeper that drains it, the SQL ledger, and the one query layer over it."""
