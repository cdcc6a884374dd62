"""The rules that fuse bodies, and that prepare and arrange dense work."""
