"""Products with sparse matrices, against PyTorch eager."""

import pytest
import torch
import torch.nn.functional as F
from torch import randint, randn
from torch.export import Dim, export

import regraft
from tests.frontends.programs import Function

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

COO, CSR, CSC = LAYOUTS = torch.sparse_coo, torch.sparse_csr, torch.sparse_csc


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def matrix(layout, share=0.5, shape=(6, 4)):
    """Its second row is empty."""
    dense = randn(shape) * (torch.rand(shape) < share)
    dense[1] = 0
    return dense.to_sparse(layout=layout)


def agrees(module, *calls, **options):
    model = regraft.Model(export(module, calls[0], **options))
    for inputs in calls:
        torch.testing.assert_close(model(*inputs), module(*inputs), equal_nan=True)
    return model


def products(a, x, y):
    return [
        torch.sparse.mm(a, x),
        a @ x[:, 0],
        torch.addmm(x[0], a, x, beta=2, alpha=3),
        torch.addmm(x[0] / 0, a, x, beta=0),
        torch.mm(a.t(), y),
        y.T @ a,
        F.linear(x.T, a) if a.layout == COO else F.linear(x.T, a, y[:, 0]),
    ]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_buffer(layout):
    module = Function(lambda self, *xs: products(self.a, *xs), a=matrix(layout))
    agrees(module, (randn(4, 3), randn(6, 3)))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_an_input_has_any_number_of_entries(layout):
    x, y = randn(4, 3), randn(6, 3)
    module = Function(lambda a, x, y: (a @ x, a.t() @ y))
    model = agrees(module, *((matrix(layout, share), x, y) for share in (0.5, 1, 0)))
    with pytest.raises(TypeError, match="with the layout sparse_c"):
        model(randn(6, 4), x, y)
    with pytest.raises(ValueError, match=r"the shape \[6, 4\], not \[6, 5\]"):
        model(matrix(layout, shape=(6, 5)), x, y)


def test_a_parameter_a_constant_and_a_matrix_without_entries():
    constant = matrix(COO)
    module = Function(
        lambda self, x: (self.a @ x, constant @ x, self.none @ x), none=matrix(CSR, 0)
    )
    module.a = torch.nn.Parameter(matrix(COO), requires_grad=False)
    agrees(module, (randn(4, 3),))


@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16], ids=str)
def test_other_types(dtype):
    module = Function(lambda self, x: self.a @ x, a=randint(-2, 3, (6, 4)).to(dtype).to_sparse())
    agrees(module, (randint(9, (4, 3)).to(dtype),))


def test_a_matrix_that_the_program_builds():
    def spread(indices, values, x):
        return torch.sparse_coo_tensor(indices, values, (5, 4)).coalesce() @ x

    calls = [(randint(4, (2, count)), randn(count), randn(4, 3)) for count in (30, 7, 0)]
    sizes = {1: Dim.AUTO}, {0: Dim.AUTO}, None
    model = agrees(Function(spread), *calls, dynamic_shapes=(sizes,))
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        model(torch.tensor([[0], [4]]), randn(1), randn(4, 3))


def test_a_write_into_the_values_reaches_the_matrix_and_not_its_copies():
    def spread(indices, values, x):
        built = torch.sparse_coo_tensor(indices, values := values * 2, (4, 4))
        matrices = built, built.coalesce(), built.t()
        values.add_(1)
        return [each @ x for each in matrices]

    agrees(Function(spread), (randint(4, (2, 9)), randn(9), randn(4, 3)))


def test_means_and_extremes_count_only_the_entries():
    def reduced(self, x):
        matrices = self.a, self.b.to_sparse_csr()
        return [torch.sparse.mm(a, x, how) for a in matrices for how in ("mean", "amax", "min")]

    x = randn(4, 3)
    x[2, 1] = torch.nan
    agrees(Function(reduced, a=matrix(CSR), b=matrix(CSC)), (x,))


def test_a_stored_matrix_is_one_loop_over_its_offsets():
    module = Function(lambda self, x: (self.a @ x).relu(), a=matrix(COO, shape=(60, 40)))
    report = regraft.explain(regraft.from_torch(export(module, (randn(40, 32),))))
    [kernel] = (each.kernel for each in report.operations)
    assert kernel.startswith("segments")


def test_no_row_is_stored_for_each_entry_of_a_tall_input():
    inputs = matrix(CSR, 0.01, (30_000, 40)), randn(40, 32)
    report = regraft.explain(regraft.from_torch(export(Function(torch.sparse.mm), inputs)))
    [read] = (each for each in report.operations if "lift_take" in each.rules)
    assert read.kernel.startswith("segments")


@pytest.mark.slow
@pytest.mark.parametrize("layout", [COO, CSR], ids=str)
def test_layers_of_torch_geometric(layout):
    from torch_geometric import nn

    def network(self, x):
        for layer in self.layers:
            x = layer(x, self.a).relu()
        return x

    module = Function(network, a=matrix(layout, shape=(9, 9)))
    module.layers = torch.nn.ModuleList(
        [
            *(nn.SAGEConv(8, 8, aggr=how) for how in ("mean", "max")),
            nn.GCNConv(8, 8, normalize=False),
            nn.GINConv(torch.nn.Linear(8, 8)),
        ]
    )
    agrees(module.requires_grad_(False), (randn(9, 8),))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda a, x: a.values().sum() + x, "aten.values.* as if it had no entries"),
        (lambda a, x: a.to_dense() @ x, "aten.to_dense.* of a sparse tensor is not supported"),
        (lambda a, x: a.t(), "returns a sparse tensor"),
        (lambda a, x: torch.sparse.mm(a.to_sparse_csr(), x, "mean"), "entries may repeat"),
    ],
)
def test_other_uses_are_refused(function, message):
    program = export(Function(function), (matrix(COO), randn(4, 3)))
    with pytest.raises(regraft.ModelError, match=message):
        regraft.from_torch(program)
