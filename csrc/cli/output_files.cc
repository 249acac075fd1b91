#include "csrc/cli/output_files.h"

#include <fmt/format.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>

#include "csrc/errors.h"
#include "csrc/text/words.h"

namespace dlinspect::cli {
namespace {

namespace fs = std::filesystem;

// Whether writing one would replace the other. Devices, such as /dev/null, lose nothing.
bool is_same_file(const std::string& a, const std::string& b) {
  if (a.empty() || b.empty() || a == "-" || b == "-") return false;
  std::error_code error;
  if (fs::exists(a, error)) return fs::is_regular_file(a, error) && fs::equivalent(a, b, error);
  const fs::path full = fs::weakly_canonical(fs::absolute(a, error), error);
  return !error && full == fs::weakly_canonical(fs::absolute(b, error), error);
}

}  // namespace

void check_outputs(const std::vector<NamedFile>& outputs, std::vector<NamedFile> inputs) {
  for (const NamedFile& output : outputs) {
    const auto& [flag, file] = output;
    if (file.empty() || file == "-") continue;
    std::error_code missing;
    if (fs::canonical(file, missing).extension() == ".jsonl") {
      throw InputError(
          fmt::format("{} would overwrite the record {}; name another file", flag, quote(file)));
    }
    for (const NamedFile& other : inputs) {
      if (!is_same_file(file, other.path)) continue;
      throw InputError(fmt::format("{} would overwrite the file of {}, {}; name another", flag,
                                   other.flag, quote(other.path)));
    }
    if (!fs::is_directory(fs::absolute(file).parent_path(), missing)) {
      throw InputError(fmt::format("{}: cannot be written: its folder does not exist; create it",
                                   printable(file)));
    }
    inputs.push_back(output);
  }
}

void write_output(const std::string& file, const std::string& text) {
  const bool is_stdout = file == "-";
  FILE* stream = is_stdout ? stdout : std::fopen(file.c_str(), "wb");
  if (stream != nullptr) {
    const bool is_written = std::fwrite(text.data(), 1, text.size(), stream) == text.size();
    if ((is_stdout ? std::fflush(stream) : std::fclose(stream)) == 0 && is_written) return;
  }
  throw InputError(fmt::format("{}: cannot be written: {}; name another place",
                               is_stdout ? "stdout" : file, std::strerror(errno)));
}

}  // namespace dlinspect::cli
