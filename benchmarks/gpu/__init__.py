"""regraft against PyTorch on a GPU, in two steps: `prepare` here, `measure` there."""
