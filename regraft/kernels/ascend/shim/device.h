// The NPU as TVM's `ext_dev` device: one stream, a pool of memory, and the two-phase call.
#pragma once

#include <memory>
#include <mutex>

#include "operands.h"

namespace regraft::ascend {

// A queued launch holds its tensors, so memory that reaches the pool is idle, and fresh memory can
// be filled from the host without waiting for the stream.
class Npu final : public tvm::runtime::DeviceAPI {
 public:
  // Never destroyed: tensors may be freed while the process exits.
  static Npu& Get() {
    static Npu* npu = new Npu;
    return *npu;
  }

  template <typename FirstPhase, typename... Arguments>
  void Launch(Operator<FirstPhase> launched, const Arguments&... arguments) {
    Lock lock = Enter();
    if (queue_.size() >= kMostQueued) Wait();
    auto operands = std::make_unique<Operands>(*cann_, in_use_);
    std::string name = launched.name;
    auto* prepare = cann_->libraries.Find<FirstPhase>(name + "GetWorkspaceSize");
    auto* run = cann_->libraries.Find<SecondPhase>(name);

    uint64_t size = 0;
    aclOpExecutor* executor = nullptr;
    if (int status = prepare(operands->Pass(arguments)..., &size, &executor)) {
      cann_->Check(status, name + "GetWorkspaceSize on " + Chip());
    }
    // Running an executor frees it. Until then, that is our job.
    std::unique_ptr<aclOpExecutor, int (*)(aclOpExecutor*)> owned(executor,
                                                                  cann_->aclDestroyAclOpExecutor);
    void* workspace = size ? Workspace(size, *operands) : nullptr;
    // Even a launch that fails may have queued some of its work.
    queue_.push_back({name, std::move(operands)});
    cann_->Check(run(workspace, size, owned.release(), stream_), name);
  }

  bool Has(const char* function) {
    Lock lock = Enter();
    return cann_->libraries.Address(function);
  }

  std::string Chip() {
    Lock lock = Enter();
    const char* name = cann_->aclrtGetSocName();
    return name ? name : "an unknown chip";
  }

  // A fault inside an operator is reported here, with every operator that may be to blame.
  void Wait() {
    Lock lock = Enter();
    if (queue_.empty()) return;
    std::vector<Queued> finished = std::exchange(queue_, {});
    if (int status = cann_->aclrtSynchronizeStream(stream_)) {
      std::string names;
      for (const Queued& each : finished) names += (names.empty() ? "" : ", ") + each.name;
      cann_->Check(status, "aclrtSynchronizeStream, after " + names + ",");
    }
  }

  Tensor Upload(const void* bytes, Shape shape, DLDataType dtype) {
    Lock lock = Enter();
    Tensor tensor = Allocate(shape, dtype, kNpu);
    Transfer(tensor.data_ptr(), bytes, Bytes(tensor), kToDevice);
    return tensor;
  }

  Tensor Download(const Tensor& tensor) {
    Tensor copy = Allocate(tensor.shape(), tensor.dtype(), kHost);
    Lock lock = Enter();
    Wait();
    Transfer(copy.data_ptr(), Start(tensor), Bytes(tensor), kToHost);
    return copy;
  }

  // Uploaded once, and kept until `constant` is gone or the memory is asked back.
  Tensor Constant(const Tensor& constant) {
    Lock lock = Enter();
    auto owner = tvm::ffi::details::ObjectUnsafe::ObjectPtrFromObjectRef<Object>(constant);
    if (auto found = constants_.find(owner.get()); found != constants_.end()) {
      return found->second.copy;
    }
    ForgetDeadConstants();
    Tensor copy = Upload(Start(constant), constant.shape(), constant.dtype());
    constants_.emplace(owner.get(), Resident{owner, copy});
    return copy;
  }

  // CANN has this switch only for a whole context, so it stays on.
  void UseDeterministicKernels() {
    Lock lock = Enter();
    cann_->Check(cann_->aclrtCtxSetSysParamOpt(kOptionDeterministic, 1), "aclrtCtxSetSysParamOpt");
  }

  // Hands back to CANN every block that no caller's tensor uses.
  void ReleaseMemory() {
    Lock lock = Enter();
    Wait();
    ReleaseCaches();
  }

  // The same without waiting, so that it takes no error away from the call that caused it.
  // A launch that is still queued keeps its own operands.
  void ReleaseCaches() {
    Lock lock = Enter();
    constants_.clear();
    workspace_ = Tensor();
    while (!idle_.empty()) {
      cann_->Check(cann_->aclrtFree(idle_.begin()->second), "aclrtFree");
      idle_.erase(idle_.begin());
    }
  }

  void* AllocDataSpace(DLDevice device, size_t size, size_t, DLDataType) final {
    Lock lock = Enter(device);
    auto found = idle_.find(BlockSize(size));
    void* block = found == idle_.end() ? NewBlock(BlockSize(size)) : idle_.extract(found).mapped();
    in_use_[block] = size;
    return block;
  }

  void FreeDataSpace(DLDevice, void* block) final {
    Lock lock(mutex_);
    idle_.emplace(BlockSize(in_use_.extract(block).mapped()), block);
  }

  void SetDevice(DLDevice device) final { Enter(device); }
  void StreamSync(DLDevice, TVMStreamHandle) final { Wait(); }

  void GetAttr(DLDevice device, tvm::runtime::DeviceAttrKind kind, tvm::ffi::Any* result) final {
    if (kind == tvm::runtime::kExist) {
      *result = static_cast<int>(Exists(device));
    } else if (kind == tvm::runtime::kDeviceName) {
      Enter(device);
      *result = Chip();
    }
  }

 protected:
  void CopyDataFromTo(const void* from, size_t from_offset, void* to, size_t to_offset, size_t size,
                      DLDevice source, DLDevice destination, DLDataType, TVMStreamHandle) final {
    Lock lock = Enter();
    Wait();  // aclrtMemcpy waits for no stream.
    int kind = source.device_type != kDLExtDev        ? kToDevice
               : destination.device_type != kDLExtDev ? kToHost
                                                      : kOnDevice;
    Transfer(static_cast<char*>(to) + to_offset, static_cast<const char*>(from) + from_offset, size,
             kind);
  }

 private:
  using Lock = std::unique_lock<std::recursive_mutex>;

  struct Queued {
    std::string name;
    std::unique_ptr<Operands> operands;
  };

  // The weak reference also keeps the original's address from being reused.
  struct Resident {
    tvm::ffi::WeakObjectPtr<Object> original;
    Tensor copy;
  };

  static constexpr size_t kMostQueued = 64;

  // Takes the lock, and does whatever this process and this thread have not yet done to use CANN.
  Lock Enter(DLDevice device = kNpu) {
    TVM_FFI_CHECK(device.device_id == 0, ValueError)
        << "regraft uses one NPU per process, device 0, not device " << device.device_id;
    Lock lock(mutex_);
    if (!cann_) {
      auto cann = std::make_unique<Cann>();
      // Never undone: one aclFinalize would end CANN for its other users too.
      if (int status = cann->aclInit(nullptr); status != kRepeatedInit) {
        cann->Check(status, "aclInit");
      }
      cann_ = std::move(cann);
    }
    static thread_local bool has_context = false;
    if (!has_context) cann_->Check(cann_->aclrtSetDevice(0), "aclrtSetDevice");
    has_context = true;
    if (!stream_) cann_->Check(cann_->aclrtCreateStream(&stream_), "aclrtCreateStream");
    return lock;
  }

  void ForgetDeadConstants() {
    for (auto at = constants_.begin(); at != constants_.end();) {
      at = at->second.original.expired() ? constants_.erase(at) : std::next(at);
    }
  }

  bool Exists(DLDevice device) {
    try {
      Enter(device);
      return true;
    } catch (const tvm::ffi::Error&) {
      return false;
    }
  }

  // Sizes go up in steps of at most an eighth, so that a growing tensor finds blocks to reuse.
  // None is zero, which aclrtMalloc refuses.
  static size_t BlockSize(size_t size) {
    size_t step = 512;
    while (16 * step <= size) step *= 2;
    return std::max((size + step - 1) / step * step, step);
  }

  void* NewBlock(size_t size) {
    void* block = nullptr;
    int status = cann_->aclrtMalloc(&block, size, kHugePagesFirst);
    if (status == kOutOfMemory) {
      cann_->TakeMessage();
      ReleaseMemory();
      status = cann_->aclrtMalloc(&block, size, kHugePagesFirst);
    }
    cann_->Check(status, "aclrtMalloc of " + std::to_string(size) + " bytes");
    return block;
  }

  // Launches run in order, so they can all share one.
  void* Workspace(uint64_t size, Operands& user) {
    if (!workspace_.defined() || workspace_.numel() < static_cast<int64_t>(size)) {
      workspace_ = Allocate({static_cast<int64_t>(size)}, DLDataType{kDLUInt, 8, 1}, kNpu);
    }
    user.Keep(workspace_);
    return workspace_.data_ptr();
  }

  void Transfer(void* to, const void* from, size_t size, int kind) {
    if (size) cann_->Check(cann_->aclrtMemcpy(to, size, from, size, kind), "aclrtMemcpy");
  }

  std::recursive_mutex mutex_;
  std::unique_ptr<Cann> cann_;
  void* stream_ = nullptr;
  std::vector<Queued> queue_;
  Tensor workspace_;
  std::unordered_map<const Object*, Resident> constants_;
  std::multimap<size_t, void*> idle_;
  Allocations in_use_;
};

}  // namespace regraft::ascend
