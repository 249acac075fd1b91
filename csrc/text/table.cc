#include "csrc/text/table.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <utility>

namespace dlinspect {
namespace {

// One very long name should not push every other row off the screen.
constexpr size_t kWidestColumn = 100;

bool wants_colour() {
  const char* no_colour = std::getenv("NO_COLOR");
  const char* terminal = std::getenv("TERM");
  return isatty(STDOUT_FILENO) == 1 && (no_colour == nullptr || *no_colour == '\0') &&
         (terminal == nullptr || std::string_view(terminal) != "dumb");
}

// Characters, without colour codes.
size_t width_of(std::string_view cell) {
  size_t width = 0;
  bool in_code = false;
  for (const char c : cell) {
    if (c == '\x1b') in_code = true;
    if (!in_code && (c & 0xC0) != 0x80) ++width;
    if (c == 'm') in_code = false;
  }
  return width;
}

}  // namespace

std::string styled(std::string_view text, Style style) {
  static const bool colour = wants_colour();
  if (!colour || text.empty()) return std::string(text);
  constexpr std::array kCodes = {"\x1b[1m", "\x1b[2m", "\x1b[31m", "\x1b[33m", "\x1b[32m"};
  return std::string(kCodes[static_cast<size_t>(style)]).append(text).append("\x1b[0m");
}

void Table::add_header(Words cells) {
  for (std::string& cell : cells) cell = styled(cell, Style::kBold);
  add_row(std::move(cells));
}

void Table::add_row(Words cells) { rows_.push_back(std::move(cells)); }

std::string Table::render(size_t indent) const {
  std::vector<size_t> widths(alignments_.size());
  for (const Words& row : rows_) {
    for (size_t i = 0; i < std::min(row.size(), widths.size()); ++i) {
      const bool runs_on = i + 1 == row.size() && alignments_[i] == 'l';
      if (!runs_on) widths[i] = std::max(widths[i], std::min(width_of(row[i]), kWidestColumn));
    }
  }
  std::string text;
  for (const Words& row : rows_) {
    std::string line(indent, ' ');
    for (size_t i = 0; i < std::min(row.size(), widths.size()); ++i) {
      const std::string padding(widths[i] - std::min(widths[i], width_of(row[i])), ' ');
      line += (alignments_[i] == 'r' ? padding + row[i] : row[i] + padding) + "  ";
    }
    line.erase(line.find_last_not_of(' ') + 1);
    text += line + '\n';
  }
  return text;
}

}  // namespace dlinspect
