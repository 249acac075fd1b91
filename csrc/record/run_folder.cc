#include "csrc/record/run_folder.h"

#include <fcntl.h>
#include <fmt/chrono.h>
#include <fmt/format.h>
#include <unistd.h>

#include <cerrno>
#include <charconv>
#include <ctime>
#include <map>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "csrc/errors.h"

namespace dlinspect::record {
namespace {

namespace fs = std::filesystem;

// Takes `prefix` and the number after it off the front of `text`.
std::optional<int64_t> take_number(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return std::nullopt;
  int64_t number = 0;
  const auto [end, error] = std::from_chars(text.begin() + prefix.size(), text.end(), number);
  if (error != std::errc{}) return std::nullopt;
  text = {end, text.end()};
  return number;
}

std::vector<fs::path> entries(const fs::path& folder) {
  std::error_code missing;
  return {fs::directory_iterator(folder, missing), fs::directory_iterator()};
}

std::string_view prefix_of(Stream stream) {
  return stream == Stream::kStatistics ? "record-" : "verdicts-";
}

// By part, then by rank, with -1 for the merged file.
std::map<int64_t, std::map<int64_t, fs::path>> record_files(const fs::path& run, Stream stream) {
  std::map<int64_t, std::map<int64_t, fs::path>> files;
  for (const fs::path& path : entries(run)) {
    const std::string name = path.filename();
    std::string_view rest = name;
    const auto part = take_number(rest, prefix_of(stream));
    const auto rank = take_number(rest, "-rank");
    if (part && rest == ".jsonl") files[*part][rank.value_or(-1)] = path;
  }
  return files;
}

// Numbers order the runs, since clocks and modification times cannot be trusted to.
std::optional<std::pair<int64_t, fs::path>> newest_run(const fs::path& log_dir) {
  std::optional<std::pair<int64_t, fs::path>> newest;
  for (const fs::path& path : entries(log_dir)) {
    const std::string name = path.filename();
    std::string_view rest = name;
    const auto number = take_number(rest, "run-");
    constexpr size_t kTimeLength = std::string_view("-20260131T235959Z").size();
    if (!number || rest.size() != kTimeLength || !rest.ends_with('Z')) continue;
    if (!newest || *newest < std::pair(*number, path)) newest = {*number, path};
  }
  return newest;
}

std::optional<fs::path> existing_run(const fs::path& folder) {
  for (const Stream stream : {Stream::kStatistics, Stream::kVerdicts}) {
    if (!record_files(folder, stream).empty()) return folder;
  }
  if (const auto newest = newest_run(folder)) return newest->second;
  return std::nullopt;
}

void reject_unless_full(std::error_code error, const fs::path& path) {
  if (!error || error.value() == ENOSPC || error.value() == EDQUOT) return;
  throw InputError(fmt::format("cannot create {}: {}; pass a log_dir that can be written",
                               path.string(), error.message()));
}

fs::path create_run(const fs::path& log_dir) {
  std::error_code error;
  fs::create_directories(log_dir, error);
  reject_unless_full(error, log_dir);
  const auto newest = newest_run(log_dir);
  const std::time_t now = std::time(nullptr);
  std::tm utc{};
  gmtime_r(&now, &utc);
  // Another job may take a name between the look and the creation.
  for (int64_t number = newest ? newest->first + 1 : 1;; ++number) {
    fs::path run = log_dir / fmt::format("run-{:04}-{:%Y%m%dT%H%M%S}Z", number, utc);
    if (error || fs::create_directory(run, error) || error) {
      reject_unless_full(error, run);
      return run;
    }
  }
}

// The newest file of `stream` that this process is writing in a run folder or log_dir.
// The op library and the Python module each hold a copy of this code, so a static variable could
// not tell one of the other's writers. The process's open files can.
std::optional<fs::path> file_being_written(const fs::path& folder, Stream stream) {
  std::error_code error;
  const fs::path real_folder = fs::canonical(folder, error);
  if (error) return std::nullopt;
  std::optional<fs::path> newest;
  for (const fs::path& link : entries("/proc/self/fd")) {
    const fs::path file = fs::read_symlink(link, error);
    const fs::path run = file.parent_path();
    if (run != real_folder && run.parent_path() != real_folder) continue;
    if (!file.filename().string().starts_with(prefix_of(stream))) continue;
    const int flags = fcntl(std::stoi(link.filename()), F_GETFL);
    if (flags < 0 || (flags & O_APPEND) == 0 || !fs::exists(file, error)) continue;
    if (!newest || *newest < file) newest = file;
  }
  if (!newest) return std::nullopt;
  return folder / newest->lexically_relative(real_folder);
}

std::optional<fs::path> run_to_continue(const fs::path& folder, int64_t start_step, Stream stream) {
  const bool is_statistics = stream == Stream::kStatistics;
  const Stream other = is_statistics ? Stream::kVerdicts : Stream::kStatistics;
  if (const auto companion = file_being_written(folder, other)) {
    fs::path run = companion->parent_path();
    // A second attachment from step 0 must not supersede the first one's statistics.
    if (!is_statistics || start_step > 0 || record_files(run, stream).empty()) return run;
  }
  return start_step > 0 ? existing_run(folder) : std::nullopt;
}

}  // namespace

fs::path Part::file(std::optional<int64_t> rank) const {
  return run / fmt::format("{}{:04}{}.jsonl", prefix_of(stream), number,
                           rank ? fmt::format("-rank{}", *rank) : "");
}

Part begin_part(const fs::path& log_dir, int64_t start_step, Stream stream) {
  // Absolute, because the program may change its working directory.
  const fs::path folder = fs::absolute(log_dir.empty() ? "." : log_dir);
  const std::optional<fs::path> continued = run_to_continue(folder, start_step, stream);
  Part part{continued ? *continued : create_run(folder), 0, stream};
  const auto earlier = record_files(part.run, stream);
  for (part.number = earlier.empty() ? 0 : earlier.rbegin()->first + 1;; ++part.number) {
    const fs::path file = part.file(std::nullopt);
    const int descriptor = open(file.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    const std::error_code error(descriptor < 0 ? errno : 0, std::generic_category());
    if (descriptor >= 0) close(descriptor);
    if (error.value() == EEXIST) continue;
    // A missing folder is one that the disk had no room for.
    if (error.value() != ENOENT) reject_unless_full(error, file);
    return part;
  }
}

std::vector<std::vector<fs::path>> files_by_part(const fs::path& run, Stream stream) {
  std::error_code missing;
  if (fs::is_regular_file(run, missing)) {
    // A file may have been renamed, so whatever it holds counts as the first stream.
    if (stream != Stream::kStatistics) return {};
    return {{run}};
  }
  const std::optional<fs::path> folder = existing_run(run);
  if (!folder) {
    throw FileNotFound(fmt::format(
        "{}: {}; pass the log_dir given to attach or StepMonitor, or a run folder in it",
        run.string(), fs::exists(run, missing) ? "holds no run" : "no such folder"));
  }
  std::vector<std::vector<fs::path>> parts;
  for (const auto& [number, by_rank] : record_files(*folder, stream)) {
    std::vector<fs::path>& files = parts.emplace_back();
    for (const auto& [rank, file] : by_rank) files.push_back(file);
  }
  return parts;
}

}  // namespace dlinspect::record
