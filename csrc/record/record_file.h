#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <system_error>

namespace dlinspect::record {

// Appends whole lines, unbuffered, so that a killed job loses none that it has handed over. After
// a failure the file holds whole lines only, and the next call tries again.
class RecordFile {
 public:
  RecordFile(std::filesystem::path path, std::string header);
  ~RecordFile();
  RecordFile(const RecordFile&) = delete;
  RecordFile& operator=(const RecordFile&) = delete;

  // Writes the header first, if it is still owed.
  [[nodiscard]] std::error_code append(std::string_view lines);
  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

 private:
  std::error_code write_whole(std::string_view text);

  std::filesystem::path path_;
  std::string header_;
  int descriptor_ = -1;
  off_t size_ = 0;
};

}  // namespace dlinspect::record
