// Indices on their way to the NPU. CANN defines no result for one that is negative or out of
// range, and no winner among duplicates, so none of those gets past this file.
#pragma once

#include <limits>
#include <unordered_set>

#include "tensors.h"

namespace regraft::ascend {

// As a point's first coordinate: a write that is skipped, or a read that gives zero.
constexpr int64_t kNowhere = std::numeric_limits<int64_t>::min();

inline Tensor Upload(const Dims& numbers, Shape shape) {
  return Npu::Get().Upload(numbers.data(), shape, DLDataType{kDLInt, 64, 1});
}

// The rows of an int64 tensor on the host: one for each point, with a coordinate for each axis.
class Points {
 public:
  Points(const Tensor& indices, Dims axes) : axes_(std::move(axes)) {
    TVM_FFI_CHECK(indices.device().device_type == kDLCPU && indices.IsContiguous() &&
                      indices.dtype() == (DLDataType{kDLInt, 64, 1}),
                  TypeError)
        << "indices must be a contiguous int64 tensor on the CPU";
    rows_ = reinterpret_cast<const int64_t*>(Start(indices));
    count_ = indices.numel() / width();
    for (int64_t point = 0; point < count_; ++point) {
      if (!IsNowhere(point)) CheckRange(point);
    }
  }

  int64_t count() const { return count_; }
  int64_t width() const { return axes_.size(); }
  const int64_t* operator[](int64_t point) const { return rows_ + point * width(); }
  bool IsNowhere(int64_t point) const { return (*this)[point][0] == kNowhere; }

  // The points that have a place, in order.
  Dims Placed() const {
    Dims placed;
    for (int64_t point = 0; point < count_; ++point) {
      if (!IsNowhere(point)) placed.push_back(point);
    }
    return placed;
  }

  // The last point at each place, in order.
  Dims Winners() const {
    Dims winners;
    std::unordered_set<int64_t> taken(count_);
    for (int64_t point = count_ - 1; point >= 0; --point) {
      if (!IsNowhere(point) && taken.insert(Place(point)).second) winners.push_back(point);
    }
    return {winners.rbegin(), winners.rend()};
  }

  // The rows of the `chosen` points.
  Dims Rows(const Dims& chosen) const {
    Dims rows;
    rows.reserve(chosen.size() * width());
    for (int64_t point : chosen) rows.insert(rows.end(), (*this)[point], (*this)[point + 1]);
    return rows;
  }

  // Every row, with the origin for a point that has no place.
  Dims RowsOrOrigin() const {
    Dims rows((*this)[0], (*this)[count_]);
    for (int64_t point = 0; point < count_; ++point) {
      if (IsNowhere(point)) std::fill_n(&rows[point * width()], width(), 0);
    }
    return rows;
  }

 private:
  void CheckRange(int64_t point) const {
    for (int64_t axis = 0; axis < width(); ++axis) {
      int64_t index = (*this)[point][axis];
      TVM_FFI_CHECK(0 <= index && index < axes_[axis], IndexError)
          << "index " << index << " is out of bounds for axis " << axis << " with size "
          << axes_[axis];
    }
  }

  int64_t Place(int64_t point) const {
    int64_t place = 0;
    for (int64_t axis = 0; axis < width(); ++axis) {
      place = place * axes_[axis] + (*this)[point][axis];
    }
    return place;
  }

  Dims axes_;
  const int64_t* rows_;
  int64_t count_;
};

}  // namespace regraft::ascend
