"""Building new ONNX nodes, in the opset of the graph that they are for."""
