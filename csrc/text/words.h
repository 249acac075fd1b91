// The pieces that messages are made of.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "csrc/text/strings.h"

namespace dlinspect {

// A JSON string literal: on one line and valid UTF-8, whatever `text` holds.
std::string quote(std::string_view text);

// Text from a user's file, quoted if it holds control characters, which a terminal would obey.
std::string printable(std::string_view text);

// `a, b, c and 4 more`.
std::string list_some(std::span<const std::string> items, size_t limit);

// Edits between two spellings, ignoring case. Swapping neighbours is one edit.
size_t edit_distance(std::string_view a, std::string_view b);

// The `limit` names that come closest to containing `fragment`, quoted and listed.
std::string nearest_names(std::string_view fragment, std::span<const std::string> names,
                          size_t limit = 3);

// `did you mean "x"?` if a choice is close to `found`, else `expected one of: ...`.
std::string suggest(std::string_view found, std::span<const std::string> choices);

// The place of `typed`, in any case, among lower-case `choices`. Throws InputError, which calls it
// an unknown `noun` and has a suggestion.
size_t parse_choice(std::string_view typed, std::span<const std::string_view> choices,
                    std::string_view noun = "choice");

}  // namespace dlinspect
