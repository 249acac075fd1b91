#pragma once

#include <string>

#include "csrc/text/words.h"

namespace dlinspect::naming {

inline constexpr const char* kRootName = "model";

// One module of a model, however many paths lead to it.
struct Layer {
  std::string name;  // its first path, without wrapper parts; unique in the model
  Words aliases;     // its other paths, and each path with the wrapper parts left in
  std::string type;
  Words parameters;  // its own, not its children's
  bool root = false;
  bool leaf = true;
  bool named = true;     // false for a list of modules, which is never called
  bool renamed = false;  // an earlier layer has the same path, so `name` has a suffix
};

}  // namespace dlinspect::naming
