// Aligned and coloured text for a terminal.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "csrc/text/words.h"

namespace dlinspect {

enum class Style : uint8_t { kBold, kDim, kRed, kYellow, kGreen };

// Leaves the text plain unless stdout is a terminal that takes colour and NO_COLOR is unset.
std::string styled(std::string_view text, Style style);

class Table {
 public:
  // A letter for each column: `l` or `r`, the side that it is aligned to.
  explicit Table(std::string_view alignments) : alignments_(alignments) {}

  void add_header(Words cells);
  // Cells may be styled. A row may be short; the last cell of a short row takes what room it needs.
  void add_row(Words cells);

  // Lines that each end in a newline.
  [[nodiscard]] std::string render(size_t indent = 0) const;

 private:
  std::string alignments_;
  std::vector<Words> rows_;
};

}  // namespace dlinspect
