// Slurm's shorthand for many names, `a[001-003,010],b7`.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "csrc/text/words.h"

namespace dlinspect::topology {

// Expands the hostlists of one file, which share a limit: a few bytes can spell billions of names.
class Hostlists {
 public:
  // Throws InputError, without a place.
  Words expand(std::string_view list);

 private:
  static constexpr size_t kMostNames = 262'144;
  size_t names_left_ = kMostNames;
};

// A hostlist that expands to these names, in this order.
std::string compress_hostlist(const Words& names);

}  // namespace dlinspect::topology
