// TVM's tensors, and the arguments of an operator in CANN's form.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/runtime/device_api.h>

#include <unordered_map>

#include "cann.h"

namespace regraft::ascend {

using tvm::ffi::Object;
using tvm::ffi::Shape;
using tvm::ffi::Tensor;

constexpr DLDevice kNpu{kDLExtDev, 0}, kHost{kDLCPU, 0};

inline bool IsOnNpu(const Tensor& tensor) { return tensor.device().device_type == kDLExtDev; }

inline int64_t ElementSize(const Tensor& tensor) { return (tensor.dtype().bits + 7) / 8; }

inline char* Start(const Tensor& tensor) {
  return static_cast<char*>(tensor.data_ptr()) + tensor.byte_offset();
}

inline size_t Bytes(const Tensor& tensor) {
  return tvm::ffi::GetDataSize(tensor.numel(), tensor.dtype());
}

// `tvm::runtime::Tensor::Empty` does this, but its header needs others that TVM's wheel lacks.
inline Tensor Allocate(Shape shape, DLDataType dtype, DLDevice device) {
  using tvm::runtime::DeviceAPI;
  struct Allocator {
    void AllocData(DLTensor* tensor) {
      tensor->data = DeviceAPI::Get(tensor->device)
                         ->AllocDataSpace(tensor->device, tvm::ffi::GetDataSize(*tensor),
                                          tvm::runtime::kAllocAlignment, tensor->dtype);
    }
    void FreeData(DLTensor* tensor) {
      DeviceAPI::Get(tensor->device)->FreeDataSpace(tensor->device, tensor->data);
    }
  };
  return Tensor::FromNDAlloc(Allocator(), shape, dtype, device);
}

inline int CannType(DLDataType dtype) {
#define REGRAFT_TYPE(theirs, ours, value) {ours, value},
  static const std::map<std::string, int> kTypes = {REGRAFT_CANN_TYPES(REGRAFT_TYPE)};
#undef REGRAFT_TYPE
  auto found = kTypes.find(tvm::ffi::DLDataTypeToString(dtype));
  TVM_FFI_CHECK(found != kTypes.end(), TypeError) << "no aclnn operator takes " << dtype;
  return found->second;
}

struct Scalar {
  int64_t value;
};

// How many bytes were asked for, by the address of each block of device memory in use.
using Allocations = std::unordered_map<void*, size_t>;

// What one launch uses. All of it must live until the stream has finished with it.
class Operands {
 public:
  Operands(const Cann& cann, const Allocations& allocations)
      : cann_(cann), allocations_(allocations) {}
  Operands(const Operands&) = delete;

  ~Operands() {
    for (aclTensor* descriptor : descriptors_) cann_.aclDestroyTensor(descriptor);
    for (aclTensorList* list : lists_) cann_.aclDestroyTensorList(list);
    for (aclScalar* scalar : scalars_) cann_.aclDestroyScalar(scalar);
  }

  void Keep(const Tensor& tensor) { tensors_.push_back(tensor); }

  // Each `Pass` turns an argument into its C form.
  int64_t Pass(int64_t number) { return number; }
  bool Pass(bool flag) { return flag; }
  std::nullptr_t Pass(std::nullptr_t) { return nullptr; }
  char* Pass(const char* literal) { return const_cast<char*>(literal); }

  aclScalar* Pass(Scalar scalar) {
    aclScalar* made = cann_.aclCreateScalar(&scalar.value, CannType(DLDataType{kDLInt, 64, 1}));
    TVM_FFI_CHECK(made, RuntimeError) << "aclCreateScalar failed: " << cann_.TakeMessage();
    return scalars_.emplace_back(made);
  }

  aclTensor* Pass(const Tensor& tensor) {
    auto owner = allocations_.find(tensor.data_ptr());
    TVM_FFI_CHECK(IsOnNpu(tensor) && owner != allocations_.end(), ValueError)
        << "an aclnn operand is not in memory of regraft.npu()";
    // The data pointer has to stay aligned, so a view's start goes into the offset.
    int64_t offset = tensor.byte_offset() / ElementSize(tensor);
    // The 910 and 310P write past the end of a view, if told that the storage ends there.
    int64_t stored = owner->second / ElementSize(tensor);
    uint64_t storage_rank = tensor.ndim() > 0 || stored > 1;  // Some take this for the rank.
    aclTensor* descriptor = cann_.aclCreateTensor(
        tensor.shape().data(), tensor.ndim(), CannType(tensor.dtype()), tensor.strides().data(),
        offset, kFormatNd, &stored, storage_rank, tensor.data_ptr());
    TVM_FFI_CHECK(descriptor, RuntimeError) << "aclCreateTensor failed: " << cann_.TakeMessage();
    Keep(tensor);
    return descriptors_.emplace_back(descriptor);
  }

  aclTensorList* Pass(const std::vector<Tensor>& members) {
    size_t first = descriptors_.size();
    for (const Tensor& member : members) Pass(member);
    aclTensorList* list = cann_.aclCreateTensorList(&descriptors_[first], members.size());
    TVM_FFI_CHECK(list, RuntimeError) << "aclCreateTensorList failed: " << cann_.TakeMessage();
    descriptors_.resize(first);  // Destroying a list destroys its members.
    return lists_.emplace_back(list);
  }

 private:
  const Cann& cann_;
  const Allocations& allocations_;
  std::vector<Tensor> tensors_;
  std::vector<aclTensor*> descriptors_;
  std::vector<aclTensorList*> lists_;
  std::vector<aclScalar*> scalars_;
};

}  // namespace regraft::ascend
