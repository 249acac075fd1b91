// Where records lie: <log_dir>/run-<number>-<time>/record-<part>[-rank<r>].jsonl. Each start or
// resumption of a run adds a part, so no file ever has two writers.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

namespace dlinspect::record {

struct Part {
  std::filesystem::path run;
  int64_t number = 0;

  [[nodiscard]] std::filesystem::path file(std::optional<int64_t> rank) const;
};

// Starts a run if `start_step` is 0 or there is none, else continues the newest. Throws InputError
// if the place cannot be written, unless it is merely full: that may pass, and must not stop a job.
Part begin_part(const std::filesystem::path& log_dir, int64_t start_step);

// The files of a run, given as its folder, its log_dir or one file: oldest part first, and within a
// part the merged file before the ranks' own. Throws FileNotFound if there is no run.
std::vector<std::vector<std::filesystem::path>> files_by_part(const std::filesystem::path& run);

}  // namespace dlinspect::record
