"""Between loops and the axes of tensors: indexed operators in, and positions on axes out."""
