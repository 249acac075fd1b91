#pragma once

#include <memory>
#include <string>
#include <string_view>

struct pcre2_real_code_8;

namespace dlinspect::config {

// A regular expression in Python's syntax, matched like `re.search`.
class Pattern {
 public:
  // `where` begins the message of the ConfigError that a bad or runaway pattern throws.
  Pattern(std::string source, std::string where);

  [[nodiscard]] bool search(std::string_view text) const;
  [[nodiscard]] const std::string& source() const { return source_; }

 private:
  std::string source_;
  std::string where_;
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace dlinspect::config
