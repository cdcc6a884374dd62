"""An ONNX model as graphs of values, for the same patterns and driver, and the way back."""
