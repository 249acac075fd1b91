// Where records lie: <log_dir>/run-<number>-<time>/<stream>-<part>[-rank<r>].jsonl. Each start or
// resumption of a run adds a part, so no file ever has two writers.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

namespace dlinspect::record {

// Statistics and verdicts have writers that start and resume on their own, so each has its own
// parts, and neither supersedes the other.
enum class Stream : uint8_t { kStatistics, kVerdicts };

struct Part {
  std::filesystem::path run;
  int64_t number = 0;
  Stream stream = Stream::kStatistics;

  [[nodiscard]] std::filesystem::path file(std::optional<int64_t> rank) const;
};

// Joins the run in which this process is writing the other stream. Failing that, starts a run if
// `start_step` is 0 or there is none, else continues the newest. Throws InputError if the place
// cannot be written, unless it is merely full: that may pass, and must not stop a job.
Part begin_part(const std::filesystem::path& log_dir, int64_t start_step,
                Stream stream = Stream::kStatistics);

// The files of a run, given as its folder, its log_dir or one file: oldest part first, and within a
// part the merged file before the ranks' own. Throws FileNotFound if there is no run.
std::vector<std::vector<std::filesystem::path>> files_by_part(const std::filesystem::path& run,
                                                              Stream stream = Stream::kStatistics);

}  // namespace dlinspect::record
