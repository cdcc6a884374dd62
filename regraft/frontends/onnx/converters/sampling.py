"""GridSample."""

from regraft.frontends.builder import Builder, Expr
from regraft.frontends.onnx.values import Node, converts
from regraft.frontends.sampling import Sampling, sample


@converts("GridSample")
def grid_sample(b: Builder, node: Node) -> Expr:
    mode = node.attrs.get("mode", "linear").removeprefix("bi")
    padding, is_aligned = node.attrs.get("padding_mode", "zeros"), node.attrs.get("align_corners")
    return sample(b, node.tensor(0), node.tensor(1), Sampling(mode, padding, bool(is_aligned)))
