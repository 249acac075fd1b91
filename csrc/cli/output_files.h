// The files that subcommands write.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace dlinspect::cli {

struct NamedFile {
  std::string_view flag;
  std::string path;  // empty if it was not asked for
};

// Throws InputError if an output would replace an input, a run record or another output, or has no
// folder. Call it first, so that no long read is wasted and no file is written without the others.
void check_outputs(const std::vector<NamedFile>& outputs, std::vector<NamedFile> inputs);

// To stdout if the file is `-`. Throws InputError.
void write_output(const std::string& file, const std::string& text);

}  // namespace dlinspect::cli
