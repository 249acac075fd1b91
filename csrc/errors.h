// Errors that the user can mend. Each message says where, what was found and what to do.
#pragma once

#include <stdexcept>

namespace dlinspect {

struct InputError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

struct ConfigError : InputError {
  using InputError::InputError;
};

struct FileNotFound : InputError {
  using InputError::InputError;
};

}  // namespace dlinspect
