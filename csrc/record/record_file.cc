#include "csrc/record/record_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

namespace dlinspect::record {

RecordFile::RecordFile(std::filesystem::path path, std::string header)
    : path_(std::move(path)), header_(std::move(header)) {}

RecordFile::~RecordFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

std::error_code RecordFile::append(std::string_view lines) {
  if (descriptor_ < 0) {
    std::error_code error;
    std::filesystem::create_directories(path_.parent_path(), error);
    if (error) return error;
    descriptor_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (descriptor_ < 0) return {errno, std::generic_category()};
    size_ = lseek(descriptor_, 0, SEEK_END);
  }
  if (const std::error_code error = write_whole(header_)) return error;
  header_.clear();
  return write_whole(lines);
}

std::error_code RecordFile::write_whole(std::string_view text) {
  for (std::string_view rest = text; !rest.empty();) {
    const ssize_t written = write(descriptor_, rest.data(), rest.size());
    if (written >= 0) {
      rest.remove_prefix(written);
    } else if (errno != EINTR) {
      const std::error_code error(errno, std::generic_category());
      // If even this fails, the reader skips the damaged line.
      [[maybe_unused]] const int status = ftruncate(descriptor_, size_);
      return error;
    }
  }
  size_ += std::ssize(text);
  return {};
}

}  // namespace dlinspect::record
