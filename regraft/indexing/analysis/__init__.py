"""What can be told of a nest: its collisions, its inverse, its scans and segments."""
