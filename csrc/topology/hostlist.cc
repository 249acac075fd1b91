#include "csrc/topology/hostlist.h"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "csrc/errors.h"
#include "csrc/text/numbers.h"

namespace dlinspect::topology {
namespace {

constexpr size_t kMostDigits = 18;
constexpr size_t kLongestName = 253;  // as in DNS

std::string excerpt(std::string_view text) {
  constexpr size_t kLongest = 60;
  return text.size() <= kLongest ? quote(text) : quote(text.substr(0, kLongest)) + "...";
}

// Splits at the commas outside brackets.
std::vector<std::string_view> split_list(std::string_view list) {
  std::vector<std::string_view> parts;
  bool in_brackets = false;
  size_t start = 0;
  for (size_t at = 0; at < list.size(); ++at) {
    if (list[at] == '[' || list[at] == ']') in_brackets = list[at] == '[';
    if (list[at] != ',' || in_brackets) continue;
    parts.push_back(list.substr(start, at - start));
    start = at + 1;
  }
  parts.push_back(list.substr(start));
  return parts;
}

std::string padded(int64_t number, size_t width) {
  const std::string digits = std::to_string(number);
  return std::string(width - std::min(width, digits.size()), '0') + digits;
}

struct Range {
  int64_t first;
  int64_t last;
  size_t width;
};

Range parse_range(std::string_view text, std::string_view entry) {
  const size_t dash = text.find('-');
  const std::string first(text.substr(0, dash));
  const std::string last(dash == std::string_view::npos ? text : text.substr(dash + 1));
  const auto is_number = [](const std::string& digits) {
    return is_digits(digits) && digits.size() <= kMostDigits;
  };
  if (!is_number(first) || !is_number(last) || std::stoll(first) > std::stoll(last)) {
    throw InputError(excerpt(text) + " in " + excerpt(entry) +
                     " is not a range of hosts; write one like 7 or 001-016, low to high");
  }
  return {std::stoll(first), std::stoll(last), first.size()};
}

// Text, and the numbers that may follow it.
struct Segment {
  std::string_view text;
  std::vector<Range> ranges;
};

std::vector<Segment> parse_entry(std::string_view entry) {
  std::vector<Segment> segments;
  size_t length = 0;
  for (std::string_view rest = entry; !rest.empty();) {
    const size_t open = rest.find('[');
    const size_t close = rest.find(']');
    if (close < open || (close == std::string_view::npos && open != close)) {
      throw InputError("the brackets of " + excerpt(entry) +
                       " do not pair up; write it like node[001-016,020]");
    }
    Segment& segment = segments.emplace_back(Segment{rest.substr(0, open), {}});
    length += segment.text.size() + (open == close ? 0 : 1);
    if (length > kLongestName) {
      throw InputError(excerpt(entry) + " is too long for a host name; is this the right file?");
    }
    if (open == close) break;
    for (const std::string_view range : split_list(rest.substr(open + 1, close - open - 1))) {
      segment.ranges.push_back(parse_range(range, entry));
    }
    rest.remove_prefix(close + 1);
  }
  return segments;
}

double count_names(const std::vector<Segment>& segments) {
  double names = 1;
  for (const Segment& segment : segments) {
    double numbers = 0;
    for (const Range& range : segment.ranges) numbers += range.last - range.first + 1;
    names *= std::max(1.0, numbers);
  }
  return names;
}

Words extend(Words stems, const Segment& segment) {
  for (std::string& stem : stems) stem += segment.text;
  if (segment.ranges.empty()) return stems;
  Words names;
  for (const std::string& stem : stems) {
    for (const Range& range : segment.ranges) {
      for (int64_t number = range.first; number <= range.last; ++number) {
        names.push_back(stem + padded(number, range.width));
      }
    }
  }
  return names;
}

// "node007" is {"node", "007"}. The number is empty if the name ends in none.
std::pair<std::string, std::string> split_number(const std::string& name) {
  const size_t start = name.find_last_not_of(kDigits) + 1;
  if (name.size() - start > kMostDigits) return {name, ""};
  return {name.substr(0, start), name.substr(start)};
}

}  // namespace

Words Hostlists::expand(std::string_view list) {
  Words all;
  for (const std::string_view entry : split_list(list)) {
    if (entry.empty()) continue;
    const std::vector<Segment> segments = parse_entry(entry);
    if (count_names(segments) > static_cast<double>(names_left_)) {
      throw InputError("with " + excerpt(entry) + " the hostlists pass the limit of " +
                       format_count(kMostNames) + " names; check the ranges");
    }
    Words names = {""};
    for (const Segment& segment : segments) names = extend(std::move(names), segment);
    names_left_ -= names.size();
    for (std::string& name : names) all.push_back(std::move(name));
  }
  return all;
}

std::string compress_hostlist(const Words& names) {
  std::string list;
  for (size_t at = 0; at < names.size();) {
    const std::string stem = split_number(names[at]).first;
    const auto number_at = [&](size_t index) {
      if (index == names.size()) return std::string();
      const auto [other_stem, number] = split_number(names[index]);
      return other_stem == stem ? number : "";
    };
    if (at > 0) list += ',';
    if (number_at(at).empty() || number_at(at + 1).empty()) {
      list += names[at++];
      continue;
    }
    list += stem + '[';
    while (!number_at(at).empty()) {
      const std::string first = number_at(at++);
      std::string last = first;
      while (number_at(at) == padded(std::stoll(last) + 1, first.size())) last = number_at(at++);
      list += (first == last ? first : first + '-' + last) + ',';
    }
    list.back() = ']';
  }
  return list;
}

}  // namespace dlinspect::topology
