"""Explaining a saved reply: bytes in, an account of them out. No I/O."""
