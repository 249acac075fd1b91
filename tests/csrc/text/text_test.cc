#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>

#include "csrc/errors.h"
#include "csrc/text/numbers.h"
#include "csrc/text/words.h"

namespace dlinspect {
namespace {

TEST(Text, PartsKeepTheEmptyOnes) {
  const auto parts_of = [](std::string_view text) {
    Words parts;
    for_each_part(text, ",-", [&](std::string_view part) { parts.emplace_back(trimmed(part)); });
    return parts;
  };
  EXPECT_EQ(parts_of("a,\tb c -,"), (Words{"a", "b c", "", ""}));
  EXPECT_EQ(parts_of(""), Words{""});
}

TEST(Text, AChoiceIgnoresCaseAndAnotherGetsASuggestion) {
  constexpr std::array<std::string_view, 2> kChoices = {"ring", "stage"};
  EXPECT_EQ(parse_choice("Stage", kChoices), 1);
  EXPECT_THAT(
      [&] { parse_choice("rnig", kChoices, "colour"); },
      ::testing::ThrowsMessage<InputError>(R"(unknown colour "rnig"; did you mean "ring"?)"));
}

TEST(Text, NumbersAreReadAsPeopleTypeThem) {
  EXPECT_EQ(parse_share("25%"), 0.25);
  EXPECT_EQ(parse_share("0.25"), 0.25);
  EXPECT_EQ(parse_grouped("1,979"), 1979);
  EXPECT_EQ(parse_count("2 x 32*8"), 512);
  EXPECT_EQ(parse_count("0", 0), 0);
  for (const char* typed : {"", "2x", "0x10", "1.5", "4k"}) {
    EXPECT_THROW(parse_count(typed, 0), InputError) << typed;
  }
}

}  // namespace
}  // namespace dlinspect
