// libopapi_nn.so: gathers and scatters, with the data types of CANN 8.5.
#include <cmath>

#include "operators.h"

using namespace standin;

namespace {

// A float of 16 bits: a sign, an exponent, and `digits` bits after the point.
struct NarrowFloat {
  int digits;

  int Infinity() const { return 0x7FFF >> digits << digits; }
  int LeastExponent() const { return 2 - (1 << (14 - digits)); }

  double Decode(uint16_t bits) const {
    int rest = bits & 0x7FFF, steps = std::max((rest >> digits) - 1, 0);
    double size = std::ldexp(rest - (steps << digits), LeastExponent() + steps - digits);
    if (rest >= Infinity()) size = rest == Infinity() ? INFINITY : NAN;
    return bits >> 15 ? -size : size;
  }

  uint16_t Encode(double value) const {
    int sign = std::signbit(value) << 15;
    if (!std::isfinite(value)) return std::isnan(value) ? 0x7FFF : sign | Infinity();
    int exponent = std::max(std::ilogb(value), LeastExponent());
    int rounded = std::nearbyint(std::ldexp(std::fabs(value), digits - exponent));
    return sign | std::min(((exponent - LeastExponent()) << digits) + rounded, Infinity());
  }
};

template <typename Number>
void AddAs(char* total, const char* addend) {
  *reinterpret_cast<Number*>(total) += *reinterpret_cast<const Number*>(addend);
}

void Add(Type type, char* total, const char* addend) {
  switch (type) {
    case kF32: return AddAs<float>(total, addend);
    case kF64: return AddAs<double>(total, addend);
    case kI8: case kU8: return AddAs<uint8_t>(total, addend);
    case kI16: return AddAs<uint16_t>(total, addend);
    case kI32: return AddAs<uint32_t>(total, addend);
    case kI64: return AddAs<uint64_t>(total, addend);
    case kBool: *total |= *addend; return;
    default:
      NarrowFloat format{type == kF16 ? 10 : 7};
      auto* bits = reinterpret_cast<uint16_t*>(total);
      double other = format.Decode(*reinterpret_cast<const uint16_t*>(addend));
      *bits = format.Encode(format.Decode(*bits) + other);
  }
}

void ExpectIndices(Tensor indices) {
  ExpectType(indices, kIndices);
  ExpectContiguous(indices);
}

void ExpectLike(Tensor tensor, Tensor data) {
  Expect(tensor->type == data->type, "the data types differ");
  ExpectContiguous(tensor);
}

Dims Points(Tensor indices) { return Before(indices->shape, Rank(indices) - 1); }

// Whether `rows` has one row of `data` for each point of `indices`.
bool FitsNd(Tensor data, Tensor indices, Tensor rows) {
  int64_t count = indices->shape.back();
  return count <= Rank(data) && rows->shape == Points(indices) + From(data->shape, count);
}

// The position in `data` that a position among those rows stands for.
Dims NdPosition(Tensor data, Tensor indices, const Dims& at, bool wraps = false) {
  Dims position, point = Before(at, Rank(indices) - 1);
  for (int64_t axis = 0; axis < indices->shape.back(); ++axis) {
    position.push_back(IndexAt(indices, point + Dims{axis}, data->shape[axis], wraps));
  }
  return position + From(at, point.size());
}

void ScatterNd(Tensor data, Tensor indices, Tensor updates) {
  auto write = [&](const Dims& at) { Move(data, NdPosition(data, indices, at), updates, at); };
  ForEach(updates->shape, write, Backwards());
}

void Copy(Tensor to, Tensor from) {
  ForEach(to->shape, [&](const Dims& at) { Move(to, at, from, at); });
}

int64_t Axis(int64_t dim, Tensor tensor) {
  Expect(-Rank(tensor) <= dim && dim < Rank(tensor), "dim is out of range");
  return dim < 0 ? dim + Rank(tensor) : dim;
}

Dims BroadcastShape(const std::vector<Tensor>& tensors) {
  Dims shape;
  for (Tensor tensor : tensors) {
    shape = Dims(std::max<int64_t>(Rank(tensor) - shape.size(), 0), 1) + shape;
    auto size = shape.end() - Rank(tensor);
    for (int64_t own : tensor->shape) *size = *size == 1 ? own : *size, ++size;
    Expect(Broadcasts(tensor->shape, shape), "the indices do not broadcast together");
  }
  return shape;
}

// Unless deterministic kernels are switched on, no two runs in a row add in the same order.
bool BackwardsThisTime() {
  static bool flipped = false;
  return Backwards() != (!Option("deterministic") && (flipped = !flipped));
}

}  // namespace

SECOND_PHASE(aclnnScatterNd)
extern "C" int aclnnScatterNdGetWorkspaceSize(Tensor data, Tensor indices, Tensor updates,
                                              aclTensor* out, uint64_t* workspace,
                                              aclOpExecutor** executor) {
  std::vector<Tensor> operands{data, indices, updates, out};
  return Prepare("aclnnScatterNd", kA2A3 | k950, operands, workspace, executor, [=]() -> Work {
    ExpectType(data, kF | Of(kBool));
    ExpectIndices(indices);
    ExpectLike(updates, data);
    ExpectLike(out, data);
    for (Tensor operand : operands) Expect(Rank(operand) >= 1, "a rank of 0");
    Expect(FitsNd(data, indices, updates), "updates do not fit indices and data");
    Expect(out->shape == data->shape, "out and data differ in shape");
    if (IsEmpty(indices) || IsEmpty(updates)) return [] {};  // `out` is never written.
    // The manual leaves `data` alone. The source writes into it, and then copies it.
    if (Option("as in the manual")) {
      return [=] { Copy(out, data), ScatterNd(out, indices, updates); };
    }
    return [=] { ScatterNd(data, indices, updates), Copy(out, data); };
  });
}

SECOND_PHASE(aclnnScatterNdUpdate)
extern "C" int aclnnScatterNdUpdateGetWorkspaceSize(aclTensor* var, Tensor indices, Tensor updates,
                                                    uint64_t* workspace,
                                                    aclOpExecutor** executor) {
  auto check = [=]() -> Work {
    ExpectType(var, kF | Of(kBool, kI8, kI64));
    ExpectIndices(indices);
    ExpectLike(updates, var);
    if (IsEmpty(var) || IsEmpty(indices) || IsEmpty(updates)) return [] {};
    return [=] {  // The entry point does not look at shapes, so wrong ones reach the kernel.
      if (Rank(indices) < 2 || indices->shape.back() > 7 || !FitsNd(var, indices, updates)) {
        Fault("aclnnScatterNdUpdate ran on shapes that its manual rules out");
      }
      ScatterNd(var, indices, updates);
    };
  };
  return Prepare("aclnnScatterNdUpdate", kA2A3 | k950, {var, indices, updates}, workspace,
                 executor, check);
}

SECOND_PHASE(aclnnIndexPutImpl)
extern "C" int aclnnIndexPutImplGetWorkspaceSize(aclTensor* self, const aclTensorList* list,
                                                 Tensor values, bool accumulate, bool /*unsafe*/,
                                                 uint64_t* workspace, aclOpExecutor** executor) {
  std::vector<Tensor> indices = IsLive(list) ? list->members : std::vector<Tensor>{nullptr};
  std::vector<Tensor> operands = indices;
  operands.insert(operands.end(), {self, values});
  auto check = [=]() -> Work {
    ExpectType(self, kW);
    ExpectLike(values, self);
    for (Tensor index : indices) ExpectIndices(index);  // Masks are not modelled.
    Expect(indices.size() <= self->shape.size(), "more indices than axes");
    if (std::any_of(operands.begin(), operands.end(), IsEmpty)) return [] {};
    Dims points = BroadcastShape(indices), shape = points + From(self->shape, indices.size());
    Expect(Product(points) <= (Rank(self) == 8 ? 40861696 : 60000000), "too many indices");
    Expect(Broadcasts(values->shape, shape), "values do not broadcast to the selection");
    auto write = [=](const Dims& at) {
      Dims position;
      for (Tensor index : indices) {
        position.push_back(IndexAt(index, Before(at, points.size()), self->shape[position.size()]));
      }
      position = position + From(at, points.size());
      if (accumulate) return Add(self->type, At(self, position), At(values, at));
      Move(self, position, values, at);
    };
    return [=] { ForEach(shape, write, BackwardsThisTime()); };
  };
  return Prepare("aclnnIndexPutImpl", kA2A3 | k950 | k910, operands, workspace, executor, check);
}

SECOND_PHASE(aclnnGatherNd)
extern "C" int aclnnGatherNdGetWorkspaceSize(Tensor self, Tensor indices, bool wraps,
                                             aclTensor* out, uint64_t* workspace,
                                             aclOpExecutor** executor) {
  auto check = [=]() -> Work {
    ExpectType(self, kF | Of(kBool, kI8, kU8, kI32, kI64));
    ExpectIndices(indices);
    ExpectLike(out, self);
    if (IsEmpty(self) || IsEmpty(indices)) return [] {};
    Expect(Rank(indices) >= 1 && FitsNd(self, indices, out), "out does not fit indices and self");
    auto read = [=](const Dims& at) { Move(out, at, self, NdPosition(self, indices, at, wraps)); };
    return [=] { ForEach(out->shape, read); };
  };
  return Prepare("aclnnGatherNd", kA2A3 | k950, {self, indices, out}, workspace, executor, check);
}

SECOND_PHASE(aclnnIndexSelect)
extern "C" int aclnnIndexSelectGetWorkspaceSize(Tensor self, int64_t dim, Tensor index,
                                                aclTensor* out, uint64_t* workspace,
                                                aclOpExecutor** executor) {
  auto check = [=]() -> Work {
    ExpectType(self, kW | kUnsigned | kComplex);
    ExpectIndices(index);
    ExpectLike(out, self);
    Expect(Rank(index) <= 1, "index has a rank above 1");
    Expect(!IsEmpty(self) && !IsEmpty(index), "nothing is promised for an empty operand");
    int64_t axis = Axis(dim, self);
    Dims shape = self->shape;
    shape[axis] = Product(index->shape);
    Expect(out->shape == shape, "out does not fit index and self");
    auto read = [=](const Dims& at) {
      Dims position = at;
      position[axis] = IndexAt(index, {at[axis]}, self->shape[axis]);
      Move(out, at, self, position);
    };
    return [=] { ForEach(shape, read); };
  };
  return Prepare("aclnnIndexSelect", kEveryChip, {self, index, out}, workspace, executor, check);
}

SECOND_PHASE(aclnnGather)
extern "C" int aclnnGatherGetWorkspaceSize(Tensor self, int64_t dim, Tensor index, aclTensor* out,
                                           uint64_t* workspace, aclOpExecutor** executor) {
  auto check = [=]() -> Work {
    ExpectType(self, kW | kUnsigned);
    ExpectIndices(index);
    ExpectLike(out, self);
    if (IsEmpty(self) || IsEmpty(index)) return [] {};
    int64_t axis = Axis(dim, self);
    Expect(Rank(index) == Rank(self), "index and self differ in rank");
    Expect(out->shape == index->shape, "out and index differ in shape");
    for (int64_t other = 0; other < Rank(self); ++other) {
      Expect(other == axis || index->shape[other] <= self->shape[other], "index is too large");
    }
    auto read = [=](const Dims& at) {
      Dims position = at;
      position[axis] = IndexAt(index, at, self->shape[axis], true);
      Move(out, at, self, position);
    };
    return [=] { ForEach(out->shape, read); };
  };
  return Prepare("aclnnGather", kA2A3, {self, index, out}, workspace, executor, check);
}
