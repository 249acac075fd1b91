#include "csrc/record/reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <future>
#include <string>
#include <system_error>
#include <utility>

#include "csrc/errors.h"
#include "csrc/record/parse.h"
#include "csrc/record/run_folder.h"
#include "csrc/text/numbers.h"

namespace dlinspect::record {
namespace {

namespace fs = std::filesystem;

std::ifstream open_record(const fs::path& file) {
  std::ifstream stream(file, std::ios::binary);
  if (!stream) {
    throw InputError(fmt::format("{}: cannot be read: {}", file.string(),
                                 std::generic_category().message(errno)));
  }
  return stream;
}

using Parts = std::vector<std::vector<fs::path>>;

int64_t bytes_in(const Parts& parts) {
  int64_t bytes = 0;
  for (const auto& files : parts) {
    for (const fs::path& file : files) {
      std::error_code gone;
      const auto size = static_cast<int64_t>(fs::file_size(file, gone));
      bytes += gone ? 0 : size;
    }
  }
  return bytes;
}

// One pass over the files of a run.
struct Reading {
  const std::function<void(StepRecord&&)>& take;
  const Progress& progress;
  int64_t total_bytes = 0;
  int64_t done_bytes = 0;
  Words warnings;
};

struct Batch {
  std::vector<StepRecord> records;
  int64_t bytes = 0;
  bool is_last = false;
};

// Parses the lines after a file's header, a batch at a time.
class BatchReader {
 public:
  explicit BatchReader(const fs::path& file) : file_(file), stream_(open_record(file)) {
    std::getline(stream_, line_);
  }

  // The records of `batch` lend their memory to the new ones.
  Batch next(Batch batch) {
    constexpr int64_t kBatchBytes = 1 << 20;
    size_t used = 0;
    for (batch.bytes = 0; batch.bytes < kBatchBytes && std::getline(stream_, line_);) {
      batch.bytes += std::ssize(line_) + 1;
      ++line_number_;
      if (used == batch.records.size()) batch.records.emplace_back();
      if (parse_step(line_, batch.records[used])) {
        ++used;
        continue;
      }
      // An unfinished last line is normal in a live or killed run.
      const bool is_blank = line_.find_first_not_of(" \t\r") == std::string::npos;
      if (!stream_.eof() && !is_blank && damaged_++ == 0) first_damaged_ = line_number_;
    }
    batch.records.resize(used);
    batch.is_last = !stream_.good();
    return batch;
  }

  void add_warning(Words& warnings) const {
    if (damaged_ == 0) return;
    warnings.push_back(fmt::format("{}:{}: skipped {}; the other steps were read", file_.string(),
                                   first_damaged_, count_of(damaged_, "damaged line")));
  }

 private:
  fs::path file_;
  std::ifstream stream_;
  std::string line_;
  int64_t line_number_ = 1;
  int64_t damaged_ = 0;
  int64_t first_damaged_ = 0;
};

// Another thread parses the next batch while the caller's takes this one.
void read_steps(const fs::path& file, int64_t superseded_from, Reading& reading) {
  BatchReader reader(file);
  Batch batch = reader.next({});
  for (Batch spare;;) {
    std::future<Batch> next;
    if (!batch.is_last) next = std::async(&BatchReader::next, &reader, std::exchange(spare, {}));
    for (StepRecord& record : batch.records) {
      if (record.step < superseded_from) reading.take(std::move(record));
    }
    reading.done_bytes += batch.bytes;
    if (batch.is_last) break;
    // A live run outgrows its total.
    const int64_t done = std::min(reading.done_bytes, reading.total_bytes);
    if (reading.progress) reading.progress(done, reading.total_bytes);
    spare = std::exchange(batch, next.get());
  }
  reader.add_warning(reading.warnings);
}

void read_parts(const Parts& parts, Reading& reading) {
  std::vector<int64_t> superseded_from(parts.size());
  int64_t earliest_later_start = INT64_MAX;
  for (size_t part = parts.size(); part-- > 0;) {
    superseded_from[part] = earliest_later_start;
    for (const fs::path& file : parts[part]) {
      const std::optional<Header> header = read_header(file);
      if (header) earliest_later_start = std::min(earliest_later_start, header->start_step);
    }
  }
  for (size_t part = 0; part < parts.size(); ++part) {
    for (const fs::path& file : parts[part]) read_steps(file, superseded_from[part], reading);
  }
}

}  // namespace

std::optional<Header> read_header(const fs::path& file) {
  std::ifstream stream = open_record(file);
  std::string line;
  std::getline(stream, line);
  const std::optional<Header> header = parse_header(line, file.string());
  const bool cut_short = stream.eof() && (line.empty() || line.starts_with('{'));
  if (!header && !cut_short) {
    throw InputError(file.string() + ":1: not the header of a dlinspect record; check the path");
  }
  return header;
}

Words read_run(const fs::path& run, const std::function<void(StepRecord&&)>& take,
               const Progress& progress) {
  // Both are listed first, since a log_dir may get a newer run while this one is read.
  const auto statistics = files_by_part(run, Stream::kStatistics);
  const auto verdicts = files_by_part(run, Stream::kVerdicts);
  Reading reading{take, progress, bytes_in(statistics) + bytes_in(verdicts)};
  read_parts(statistics, reading);
  read_parts(verdicts, reading);
  return std::move(reading.warnings);
}

}  // namespace dlinspect::record
