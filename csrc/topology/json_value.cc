#include "csrc/topology/json_value.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <istream>
#include <nlohmann/json.hpp>
#include <streambuf>
#include <utility>

#include "csrc/errors.h"
#include "csrc/text/words.h"

namespace dlinspect::topology {
namespace {

// Lets us see how far the parser has read, which it does not tell.
class Source : public std::streambuf {
 public:
  explicit Source(std::string_view text) : counted_(text.data()) {
    char* start = const_cast<char*>(counted_);
    setg(start, start, start + text.size());
  }

  int line() {
    const char* now = gptr();
    line_ += static_cast<int>(std::count(std::exchange(counted_, now), now, '\n'));
    return line_;
  }

 private:
  const char* counted_;
  int line_ = 1;
};

// Receives nlohmann's parser events.
class Builder {
 public:
  Builder(Source& source, const std::string& file) : source_(source), file_(file), open_(1) {}

  std::vector<JsonValue> take_documents() { return std::move(open_[0].children); }

  bool null() { return add(""); }
  bool boolean(bool value) { return add(value ? "true" : "false"); }
  bool number_integer(int64_t value) { return add(std::to_string(value)); }
  bool number_unsigned(uint64_t value) { return add(std::to_string(value)); }
  bool number_float(double /*value*/, const std::string& text) { return add(text); }
  bool string(const std::string& text) { return add(text); }
  bool binary(const nlohmann::json::binary_t& /*bytes*/) { return add(""); }
  bool start_object(size_t /*size*/) { return open(); }
  bool start_array(size_t /*size*/) { return open(); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(const std::string& name) {
    key_ = name;
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const std::exception& error) {
    constexpr size_t kLongestCause = 100;
    std::string_view cause = error.what();
    if (const size_t dash = cause.find(" - "); dash != std::string_view::npos) {
      cause.remove_prefix(dash + 3);
    }
    throw InputError(file_ + ':' + std::to_string(source_.line()) + ": not valid JSON (" +
                     printable(cause.substr(0, std::min(cause.find(';'), kLongestCause))) +
                     "); save it again with kubectl's -o json or aws's --output json");
  }

 private:
  static constexpr size_t kDeepest = 32;
  static constexpr std::array<std::string_view, 7> kBulk = {
      "containerStatuses", "env", "images", "managedFields", "nodeInfo", "volumeMounts", "volumes"};

  bool add(const std::string& text) {
    if (dropping_ == 0) open_.back().children.push_back({std::exchange(key_, {}), text});
    return true;
  }

  bool open() {
    if (dropping_ > 0 || open_.size() > kDeepest || std::ranges::count(kBulk, key_) > 0) {
      ++dropping_;
    } else {
      open_.push_back({std::exchange(key_, {}), {}, {}, source_.line()});
    }
    return true;
  }

  bool close() {
    key_.clear();
    if (dropping_ > 0) {
      --dropping_;
    } else {
      open_[open_.size() - 2].children.push_back(std::move(open_.back()));
      open_.pop_back();
    }
    return true;
  }

  Source& source_;
  const std::string& file_;
  std::vector<JsonValue> open_;
  std::string key_;
  size_t dropping_ = 0;
};

}  // namespace

const JsonValue& JsonValue::operator[](std::string_view member) const {
  static const JsonValue missing;
  for (const JsonValue& child : children) {
    if (child.key == member) return child;
  }
  return missing;
}

std::vector<JsonValue> parse_json(std::string_view text, const std::string& file) {
  Source source(text);
  std::istream stream(&source);
  Builder builder(source, file);
  do {
    nlohmann::json::sax_parse(stream, &builder, nlohmann::json::input_format_t::json,
                              /*strict=*/false);
  } while (!(stream >> std::ws).eof());
  return builder.take_documents();
}

}  // namespace dlinspect::topology
