"""Bytes in, facts out. Nothing here touches a socket, a file or a clock."""
