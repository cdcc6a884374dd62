// The functions that a graph calls, one for each aclnn operator.
//
// Data is on the NPU. Indices come from the host and are screened on the way. No empty operand
// reaches an operator: some would then leave their result unwritten.
#include <tvm/ffi/reflection/registry.h>

#include "points.h"

namespace regraft::ascend {
namespace {

constexpr int kMostAxes = 8;
constexpr int64_t kMostPutIndices = 40861696;

Dims Slice(const Dims& dims, size_t start, size_t end = SIZE_MAX) {
  return {dims.begin() + start, dims.begin() + std::min(end, dims.size())};
}

Dims operator+(Dims left, const Dims& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

// The rows from `start` to `end` of a contiguous tensor.
Tensor RowRange(const Tensor& tensor, int64_t start, int64_t end) {
  Dims shape = Dims{end - start} + Slice(DimsOf(tensor), 1);
  return View(tensor, shape, tensor.strides(), start * tensor.stride(0));
}

// Some entry points do not look at shapes, and hand whatever they are given to the kernel.
void CheckRanks(const char* name, std::initializer_list<Tensor> operands) {
  for (const Tensor& operand : operands) {
    TVM_FFI_CHECK(1 <= operand.ndim() && operand.ndim() <= kMostAxes, ValueError)
        << name << " takes ranks from 1 to " << kMostAxes << ", not " << operand.ndim();
  }
}

void CheckOperand(const char* name, const char* role, const Tensor& operand, const Dims& shape,
                  const Tensor& data) {
  TVM_FFI_CHECK(DimsOf(operand) == shape, ValueError)
      << name << " needs " << role << " of shape " << Format(shape) << ", not "
      << Format(DimsOf(operand));
  TVM_FFI_CHECK(operand.dtype() == data.dtype(), TypeError)
      << name << " needs " << role << " of " << data.dtype() << ", not " << operand.dtype();
}

// For the operators that take a row of coordinates for each point, and as many `rows` of data.
Points NdPoints(const char* name, const Tensor& data, const Tensor& indices, const char* role,
                const Tensor& rows) {
  CheckRanks(name, {data, indices, rows});
  int64_t width = indices.size(-1);
  TVM_FFI_CHECK(1 <= width && width <= data.ndim(), ValueError)
      << name << " cannot take " << width << " coordinates for data of rank " << data.ndim();
  Dims shape = Slice(DimsOf(indices), 0, indices.ndim() - 1) + Slice(DimsOf(data), width);
  CheckOperand(name, role, rows, shape, data);
  return Points(indices, Slice(DimsOf(data), 0, width));
}

// `out` is seen as (`outer`, points, the rest). Each run of points without a place is one copy.
void ZeroWhereNowhere(const Points& points, const Tensor& out, int64_t outer) {
  int64_t inner = out.numel() / outer / points.count();
  Tensor zero;
  for (int64_t start = 0, end; start < points.count(); start = end + 1) {
    for (end = start; end < points.count() && points.IsNowhere(end);) ++end;
    if (end == start) continue;
    const int64_t bytes = 0;
    if (!zero.defined()) zero = Npu::Get().Upload(&bytes, {1}, out.dtype());
    Shape run{outer, (end - start) * inner}, strides{points.count() * inner, 1};
    Copy(View(out, run, strides, start * inner), zero);
  }
}

void IndexSelect(Tensor data, int64_t axis, Tensor indices, Tensor out) {
  const char* name = "aclnnIndexSelect";
  CheckRanks(name, {data});
  Points points(indices, {data.size(axis)});
  Dims outer = Slice(DimsOf(data), 0, axis), inner = Slice(DimsOf(data), axis + 1);
  CheckOperand(name, "out", out, outer + Dims{points.count()} + inner, data);
  if (!out.numel()) return;
  if (data.numel()) {
    Npu::Get().Launch(name, data, axis, Upload(points.RowsOrOrigin(), {points.count()}), out);
  }
  ZeroWhereNowhere(points, out, Shape(outer).Product());
}

void Gather(Tensor data, int64_t axis, Tensor indices, Tensor out) {
  const char* name = "aclnnGather";
  CheckRanks(name, {data});
  Points points(indices, {data.size(axis)});
  Dims shape = DimsOf(data);
  shape[axis] = out.size(axis);
  CheckOperand(name, "out", out, shape, data);
  TVM_FFI_CHECK(points.count() == out.numel(), ValueError) << name << " needs an index per element";
  if (!out.numel()) return;
  if (data.numel()) Npu::Get().Launch(name, data, axis, Upload(points.RowsOrOrigin(), shape), out);
  ZeroWhereNowhere(points, out, 1);
}

void GatherNd(Tensor data, Tensor indices, Tensor out) {
  const char* name = "aclnnGatherNd";
  Points points = NdPoints(name, data, indices, "out", out);
  if (!out.numel()) return;
  if (data.numel()) {
    Tensor rows = Upload(points.RowsOrOrigin(), indices.shape());
    Npu::Get().Launch(name, data, rows, /*negativeIndexSupport=*/false, out);
  }
  ZeroWhereNowhere(points, out, 1);
}

// The writes that remain once skipped points are gone, and overwritten ones if `resolves`.
struct Writes {
  Writes(const char* name, const Tensor& data, const Tensor& indices, const Tensor& all_updates,
         bool resolves) {
    Points points = NdPoints(name, data, indices, "updates", all_updates);
    if (!all_updates.numel()) return;
    Dims kept = resolves ? points.Winners() : points.Placed();
    Dims row = Slice(DimsOf(data), points.width());
    count = kept.size(), width = points.width(), rows = points.Rows(kept);
    updates = Reshape(all_updates, Dims{points.count()} + row);
    if (count == 0 || count == points.count()) return;
    Tensor chosen = Empty(Dims{count} + row, data.dtype());
    Npu::Get().Launch("aclnnIndexSelect", updates, int64_t{0}, Upload(kept, {count}), chosen);
    updates = chosen;
  }

  Tensor UploadRows() const { return Upload(rows, {count, width}); }

  int64_t count = 0, width = 0;
  Dims rows;
  Tensor updates;
};

// The manual says that `data` survives, and the source writes into it. Callers must not read it
// again, and then both give the same `out`.
void ScatterNd(Tensor data, Tensor indices, Tensor updates, bool distinct, Tensor out) {
  const char* name = "aclnnScatterNd";
  std::string type = tvm::ffi::DLDataTypeToString(data.dtype());
  TVM_FFI_CHECK(type == "float16" || type == "float32" || type == "bfloat16" || type == "bool",
                TypeError)
      << name << " takes float16, float32, bfloat16 or bool, not " << type;
  CheckOperand(name, "out", out, DimsOf(data), data);
  Writes writes(name, data, indices, updates, !distinct);
  if (writes.count == 0) return Copy(out, data);
  Npu::Get().Launch(name, data, writes.UploadRows(), writes.updates, out);
}

void ScatterNdUpdate(Tensor data, Tensor indices, Tensor updates, bool distinct) {
  const char* name = "aclnnScatterNdUpdate";
  Writes writes(name, data, indices, updates, !distinct);
  TVM_FFI_CHECK(writes.width < kMostAxes, ValueError) << name << " takes at most 7 coordinates";
  if (writes.count) Npu::Get().Launch(name, data, writes.UploadRows(), writes.updates);
}

// The operator takes one tensor of indices for each axis, and only so many at a time.
void Put(const Tensor& data, const Writes& writes, bool accumulate) {
  for (int64_t start = 0; start < writes.count; start += kMostPutIndices / writes.width) {
    int64_t end = std::min(start + kMostPutIndices / writes.width, writes.count);
    std::vector<Tensor> columns;
    for (int64_t axis = 0; axis < writes.width; ++axis) {
      Dims column(end - start);
      for (int64_t point = start; point < end; ++point) {
        column[point - start] = writes.rows[point * writes.width + axis];
      }
      columns.push_back(Upload(column, {end - start}));
    }
    Npu::Get().Launch("aclnnIndexPutImpl", data, columns, RowRange(writes.updates, start, end),
                      accumulate, /*unsafe=*/false);
  }
}

void IndexPut(Tensor data, Tensor indices, Tensor updates, bool distinct) {
  Put(data, Writes("aclnnIndexPutImpl", data, indices, updates, !distinct), false);
}

void IndexAdd(Tensor data, Tensor indices, Tensor updates, bool deterministic) {
  if (deterministic) Npu::Get().UseDeterministicKernels();
  Put(data, Writes("aclnnIndexPutImpl", data, indices, updates, false), true);
}

}  // namespace

// Saved graphs call these by name. A name keeps its arguments and its meaning in every release.
TVM_FFI_STATIC_INIT_BLOCK() {
  tvm::ffi::reflection::GlobalDef()
      .def("device_api.ext_dev",
           []() -> void* { return static_cast<tvm::runtime::DeviceAPI*>(&Npu::Get()); })
      .def("regraft.ascend.to_device", ToDevice)
      .def("regraft.ascend.constant_to_device", ConstantToDevice)
      .def("regraft.ascend.to_host", ToHost)
      .def("regraft.ascend.clone", Clone)
      .def("regraft.ascend.empty", Empty)
      .def("regraft.ascend.view", View)
      .def("regraft.ascend.reshape", Reshape)
      .def("regraft.ascend.copy", Copy)
      .def("regraft.ascend.index_select", IndexSelect)
      .def("regraft.ascend.gather", Gather)
      .def("regraft.ascend.gather_nd", GatherNd)
      .def("regraft.ascend.scatter_nd", ScatterNd)
      .def("regraft.ascend.scatter_nd_update", ScatterNdUpdate)
      .def("regraft.ascend.index_put", IndexPut)
      .def("regraft.ascend.index_add", IndexAdd)
      .def("regraft.ascend.wait", [] { Npu::Get().Wait(); })
      .def("regraft.ascend.release_memory", [] { Npu::Get().ReleaseMemory(); });
}

}  // namespace regraft::ascend
