// The functions that a graph calls.
//
// Data is on the NPU. Indices come from the host and are screened on the way. No empty operand
// reaches an operator: some would then leave their result unwritten.
#include <tvm/ffi/reflection/registry.h>

#include "caches.h"
#include "reads.h"

namespace regraft::ascend {
namespace {

// As in `target="npu:a3"`. A plain "Ascend910B" belongs to the first training series.
std::string SeriesOf(const std::string& chip) {
  auto starts_with = [&](const std::string& prefix) { return chip.rfind(prefix, 0) == 0; };
  if (starts_with("Ascend910_93")) return "a3";
  if (starts_with("Ascend950") || starts_with("Ascend910_95")) return "950";
  if (starts_with("Ascend910B") && chip != "Ascend910B") return "a2";
  if (starts_with("Ascend910A") || starts_with("Ascend910P") || chip == "Ascend910B") return "910";
  return starts_with("Ascend310P") ? "310p" : "";
}

// `able` lists the series that have every operator of a module, each followed by a space.
void RequireChip(const std::string& compiled_for, const std::string& able) {
  std::string chip = Npu::Get().Chip(), series = SeriesOf(chip);
  TVM_FFI_CHECK(!series.empty(), ValueError)
      << "this NPU is " << chip << ", and regraft knows only the A2, A3, 950, 910 and 310P series";
  TVM_FFI_CHECK(able.find(series + " ") != std::string::npos, ValueError)
      << "this module was compiled for npu:" << compiled_for << ", and uses operators that " << chip
      << " lacks; compile it for npu:" << series;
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
      .def("regraft.ascend.index_add", AddByPut)
      .def("regraft.ascend.add_rows", AddRows)
      .def("regraft.ascend.multiply_rows", MultiplyRows)
      .def("regraft.ascend.append_to_cache", AppendToCache)
      .def("regraft.ascend.write_paged_cache", WritePagedCache)
      .def("regraft.ascend.write_paged_kv_cache", WritePagedKvCache)
      .def("regraft.ascend.require_chip", RequireChip)
      .def("regraft.ascend.wait", [] { Npu::Get().Wait(); })
      .def("regraft.ascend.release_caches", [] { Npu::Get().ReleaseCaches(); })
      .def("regraft.ascend.release_memory", [] { Npu::Get().ReleaseMemory(); });
}

}  // namespace regraft::ascend
