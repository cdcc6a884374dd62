// libopapi_math.so: the copy between views.
#include "operators.h"

using namespace standin;

SECOND_PHASE(aclnnInplaceCopy)
extern "C" int aclnnInplaceCopyGetWorkspaceSize(aclTensor* self, Tensor src, uint64_t* workspace,
                                                aclOpExecutor** executor) {
  return Prepare("aclnnInplaceCopy", kEveryChip, {self, src}, workspace, executor, [=]() -> Work {
    ExpectType(self, kW | kUnsigned | kComplex);
    Expect(src->type == self->type, "the stand-in does not cast");
    if (IsEmpty(self) || IsEmpty(src)) return [] {};
    Expect(Broadcasts(src->shape, self->shape), "src does not broadcast to self");
    return [=] {
      ForEach(self->shape, [&](const Dims& at) { Move(self, at, src, at); }, Backwards());
    };
  });
}
