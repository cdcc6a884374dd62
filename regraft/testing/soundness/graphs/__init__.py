"""Making graphs: from a pattern, or by changing an example. It knows no particular operator."""
