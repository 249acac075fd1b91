#include "csrc/config/pattern.h"

#include <fmt/format.h>
#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <utility>

#include "csrc/errors.h"
#include "csrc/text/words.h"

namespace dlinspect::config {
namespace {

constexpr uint32_t kMatchLimit = 1'000'000;

// Rewrites the few constructs that Python and PCRE2 read differently.
class Translator {
 public:
  explicit Translator(std::string_view python) : rest_(python) {}

  bool ascii_only = false;

  std::string run() {
    while (!rest_.empty()) {
      if (rest_.front() == '\\') {
        escape();
      } else if (rest_.front() == '[') {
        character_class();
      } else if (rest_.front() == '{') {
        brace();
      } else if (rest_.starts_with("(?")) {
        flags();
      } else {
        out_ += take(1);
      }
    }
    return out_;
  }

 private:
  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void escape() {
    const std::string_view pair = take(2);
    if (pair == "\\u" || pair == "\\U") {
      out_ += fmt::format("\\x{{{}}}", take(pair == "\\u" ? 4 : 8));
    } else if (pair == "\\Z") {
      out_ += "\\z";
    } else {
      out_ += pair == "\\v" ? "\\x0B" : pair;
    }
  }

  // Python has no [:alpha:], so within a class every bracket, colon, dot and equals is literal.
  void character_class() {
    out_ += take(rest_.starts_with("[^") ? 2 : 1);
    for (bool first = true; !rest_.empty() && (first || rest_.front() != ']'); first = false) {
      if (rest_.front() == '\\') {
        escape();
        continue;
      }
      if (std::string_view("[:.=").find(rest_.front()) != std::string_view::npos) out_ += '\\';
      out_ += take(1);
    }
    out_ += take(1);
  }

  // In Python {,n} means {0,n}, and braces with anything but digits and a comma are literal.
  void brace() {
    take(1);
    const size_t end = rest_.find_first_not_of("0123456789,");
    const bool repeats = end != std::string_view::npos && end > 0 && rest_[end] == '}' &&
                         std::ranges::count(rest_.substr(0, end), ',') <= 1;
    if (!repeats) {
      out_ += "\\{";
    } else {
      out_ += rest_.front() == ',' ? "{0" : "{";
    }
  }

  void flags() {
    out_ += take(2);
    for (const char flag : take(std::min(rest_.find_first_not_of("aimsux"), rest_.size()))) {
      ascii_only = ascii_only || flag == 'a';
      if (flag != 'a' && flag != 'u') out_ += flag;
    }
  }

  std::string_view rest_;
  std::string out_;
};

PCRE2_SPTR units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string error_text(int code) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(code, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

}  // namespace

Pattern::Pattern(std::string source, std::string where)
    : source_(std::move(source)), where_(std::move(where)) {
  Translator translator(source_);
  const std::string pcre = translator.run();
  const uint32_t options =
      PCRE2_UTF | PCRE2_MATCH_INVALID_UTF | (translator.ascii_only ? 0 : PCRE2_UCP);
  int error = 0;
  PCRE2_SIZE offset = 0;
  code_.reset(pcre2_compile(units(pcre), pcre.size(), options, &error, &offset, nullptr),
              pcre2_code_free);
  if (code_ == nullptr) {
    throw ConfigError(fmt::format(
        "{}: {} is not a regular expression: {}{}", where_, quote(source_), error_text(error),
        source_.starts_with('*') ? "; write .* where a shell pattern has *" : ""));
  }
}

bool Pattern::search(std::string_view text) const {
  const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  if (match == nullptr || context == nullptr) throw std::bad_alloc();
  pcre2_set_match_limit(context.get(), kMatchLimit);
  const int result =
      pcre2_match(code_.get(), units(text), text.size(), 0, 0, match.get(), context.get());
  if (result >= 0 || result == PCRE2_ERROR_NOMATCH) return result >= 0;
  throw ConfigError(fmt::format("{}: gave up matching {} against {} ({}); avoid nested repeats",
                                where_, quote(source_), quote(text), error_text(result)));
}

}  // namespace dlinspect::config
