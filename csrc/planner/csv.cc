#include "csrc/planner/csv.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "csrc/errors.h"
#include "csrc/text/numbers.h"
#include "csrc/text/text_file.h"

namespace dlinspect::planner {
namespace {

using config::Node;

constexpr size_t kMostMebibytes = 64;
constexpr int64_t kMostLines = 1'000'000;
// A spreadsheet may write all of its 16,384 columns.
constexpr size_t kMostCells = 65'536;
// Each cell carries its column's name, and no column that is read has a longer one.
constexpr size_t kLongestColumnName = 200;

// From the end, so that a long cell with many quotes is not read again for each.
bool is_white(const std::string& cell) { return cell.find_last_not_of(" \t") == std::string::npos; }

struct Cursor {
  std::string_view file;
  std::string_view rest;
  int64_t line = 1;
  bool in_quotes = false;
};

// As in RFC 4180: a quoted cell may hold separators, line ends and doubled quotes.
Words take_cells(Cursor& cursor, char separator) {
  Words cells(1);
  std::string_view& rest = cursor.rest;
  while (!rest.empty()) {
    const char c = rest.front();
    rest.remove_prefix(1);
    if (c == '\n') ++cursor.line;
    if (c == '"' && cursor.in_quotes && rest.starts_with('"')) {
      cells.back() += c;
      rest.remove_prefix(1);
    } else if (c == '"' && (cursor.in_quotes || is_white(cells.back()))) {
      cursor.in_quotes = !cursor.in_quotes;
    } else if (cursor.in_quotes || (c != separator && c != '\n')) {
      cells.back() += c;
    } else if (c == separator) {
      if (cells.size() == kMostCells) {
        throw InputError(fmt::format("{}:{}: has over {} cells; is this the table?", cursor.file,
                                     cursor.line, format_count(kMostCells)));
      }
      cells.emplace_back();
    } else {
      break;
    }
  }
  for (std::string& cell : cells) cell = std::string(trimmed(cell));
  return cells;
}

struct Header {
  Words columns;
  char separator = ',';
};

// Leaves the cursor behind it. It has no columns if there is none.
Header find_header(Cursor& cursor, std::string_view known_column) {
  while (!cursor.rest.empty()) {
    const std::string_view line = cursor.rest.substr(0, cursor.rest.find('\n'));
    cursor.rest.remove_prefix(std::min(line.size() + 1, cursor.rest.size()));
    const int64_t number = cursor.line++;
    for (const char separator : {',', ';', '\t', '|'}) {
      Cursor in_line{cursor.file, line, number};
      Words columns = take_cells(in_line, separator);
      for (std::string& column : columns) {
        column = lowercase(column);
        std::ranges::replace(column, ' ', '_');
      }
      if (std::ranges::count(columns, known_column) > 0) return {columns, separator};
    }
  }
  return {};
}

void check_columns(const Words& columns, const std::string& where) {
  std::set<std::string_view> seen;
  for (const std::string& column : columns) {
    if (column.empty() || seen.insert(column).second) continue;
    throw InputError(
        fmt::format("{}: the column {} appears twice; remove one", where, quote(column)));
  }
}

bool is_blank(const std::string& cell) {
  const std::string word = lowercase(cell);
  return word.empty() || word == "-" || word == "na" || word == "n/a" || word == "nan" ||
         word == "null";
}

// Where semicolons part the cells, a comma between digits is the decimal sign.
void use_decimal_point(std::string& cell) {
  if (cell.find_first_not_of("0123456789,") == std::string::npos &&
      std::ranges::count(cell, ',') == 1) {
    std::ranges::replace(cell, ',', '.');
  }
}

}  // namespace

void for_each_csv_row(const std::filesystem::path& file, std::string_view known_column,
                      const std::function<void(const Node&, const std::string&)>& take) {
  const std::string text = read_text_file(file, "table", kMostMebibytes);
  const std::string name = file.string();
  if (std::ranges::count(text, '\n') > kMostLines) {
    throw InputError(
        fmt::format("{}: has over {} lines; split it", name, format_count(kMostLines)));
  }
  Cursor cursor{name, text};
  const auto [columns, separator] = find_header(cursor, known_column);
  if (columns.empty()) {
    throw InputError(
        fmt::format("{}: no line names the column {}; expected a CSV file with a header", name,
                    quote(known_column)));
  }
  check_columns(columns, fmt::format("{}:{}", name, cursor.line - 1));
  while (!cursor.rest.empty()) {
    Node row{.kind = Node::Kind::kMap, .where = fmt::format("{}:{}", name, cursor.line)};
    Words cells = take_cells(cursor, separator);
    std::string problem;
    if (cursor.in_quotes) {
      problem = "a quote is never closed; is the file cut short?";
    } else if (std::ranges::all_of(cells, is_blank) || cells.front().starts_with('#')) {
      continue;
    }
    while (cells.size() > columns.size() && cells.back().empty()) cells.pop_back();
    if (cells.size() > columns.size()) {
      problem =
          fmt::format("has {} cells for {} columns; put quotes around a cell with a separator",
                      cells.size(), columns.size());
      cells.resize(columns.size());
    }
    for (size_t i = 0; i < cells.size(); ++i) {
      if (is_blank(cells[i]) || columns[i].size() > kLongestColumnName) continue;
      if (separator == ';') use_decimal_point(cells[i]);
      row.children.push_back({.kind = Node::Kind::kScalar,
                              .text = std::move(cells[i]),
                              .key = columns[i],
                              .where = row.where + ": " + columns[i]});
    }
    take(row, problem);
  }
}

}  // namespace dlinspect::planner
