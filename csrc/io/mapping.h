#pragma once

#include <memory>

#include "base/numbers.h"
#include "io/descriptor.h"
#include "io/fault_guard.h"

namespace tokenfeed {

/// A whole file, mapped for reading.
class Mapping {
 public:
  /// Null if the file can't be mapped, or if the process has mapped as many files or bytes as it
  /// can spare.
  static std::unique_ptr<Mapping> of(const Descriptor& file, u64 size);

  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  const std::byte* data() const { return data_; }

  /// Whether a read has raised SIGBUS. From then on the mapping shows only zeros.
  bool has_faulted() const { return has_any_faulted && guard_->faulted; }

  /// Asks the kernel to start reading these bytes.
  void will_need(Range bytes) const;

 private:
  Mapping(std::byte* data, u64 size, GuardedRange* guard)
      : data_(data), size_(size), guard_(guard) {}

  std::byte* data_;
  u64 size_;
  GuardedRange* guard_;
};

}  // namespace tokenfeed
