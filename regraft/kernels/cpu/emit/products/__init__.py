"""Matrix products and convolutions: their tiles, the sums in a tile, and rows by group."""
