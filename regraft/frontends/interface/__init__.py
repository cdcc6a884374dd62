"""What an imported function says of its inputs and outputs: sizes, nesting and state."""
