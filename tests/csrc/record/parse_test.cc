#include "csrc/record/parse.h"

#include <gmock/gmock.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "tests/csrc/record/scratch_folder.h"

namespace dlinspect::record {
namespace {

const std::string kFullLine =
    R"({"step":7,"time":1.500000,"rank":3,"recalled":true,"loss_scale":1024,"slots":[{"layer":)"
    R"("a\"b\n\\é😀","tensor":"wgrad","stats":{"max":"Infinity","min":-1e-05},"source_rank":)"
    R"({"min":2},"exponent_histogram":[[-149,1],[5,9]]},{"layer":"c","tensor":"output","stats":{}}],)"
    R"("scalars":{"loss":"NaN"},"order":[{"layer":"c","tensor":"output","type":"ReLU"}],"origin":)"
    R"({"layer":"c","tensor":"output","precedence":[0,1,0,2],"message":"m","next_step":"n"}})"
    "\n";

std::string as_written(std::string_view line) {
  StepRecord record;
  return parse_step(line, record) ? format_step(record) : "damaged";
}

TEST(Parse, AnySpellingOfALineReadsTheSame) {
  auto tree = nlohmann::json::parse(kFullLine);
  EXPECT_EQ(as_written(kFullLine), kFullLine);
  // Sorted keys put source_rank before stats.
  EXPECT_EQ(as_written(tree.dump(1, '\t', true) + '\r'), kFullLine);
  tree["new"] = tree["slots"][0]["new"] = nlohmann::json::parse(R"([{"]":"}\\\""},null,1e3])");
  tree["timing"] = tree["slots"][1]["source_rank"] = nullptr;
  tree["step"] = 7.0;
  EXPECT_EQ(as_written("\xEF\xBB\xBF" + tree.dump()), kFullLine);
  EXPECT_EQ(as_written(R"({"\u0073tep":1E1,"time":1e-999})"), "{\"step\":10,\"time\":0.000000}\n");
}

TEST(Parse, WhatIsMalformedIsDamaged) {
  for (const std::string_view rest :
       {R"(,})", R"(} x)", R"(,"new":[1,]})", R"(,"scalars":{"a":inf}})", R"(,"scalars":{"a":-}})",
        R"(,"scalars":{"a":"1"}})", R"(,"scalars":{"a":1e999}})", ",\"scalars\":{\"\xFF\":1}}",
        R"(,"rank":1e30})", R"(,"slots":[{"layer":"a","stats":{}}]})",
        R"(,"slots":[{"layer":"a","tensor":"b","stats":{},"exponent_histogram":[[1]]}]})"}) {
    EXPECT_EQ(as_written(R"({"step":1,"time":2)" + std::string(rest)), "damaged") << rest;
  }
  for (size_t size = 0; size + 1 < kFullLine.size(); ++size) {
    EXPECT_EQ(as_written(kFullLine.substr(0, size)), "damaged") << size;
  }
}

TEST(Parse, AnIntegerTooLargeToHoldIsDamage) {
  const std::string header = format_header({0, 2});
  ASSERT_TRUE(parse_header(header, "file"));
  for (const std::string key : {"version", "start_step", "world_size"}) {
    nlohmann::json json = nlohmann::json::parse(header);
    json[key] = 1e30;
    EXPECT_FALSE(parse_header(json.dump(), "file")) << key;
  }
  const auto verdict = [](const std::string& rank) {
    return R"({"step":1,"time":2,"verdicts":[{"kind":"slow","slowdown":1,"lost_s_per_step":1,)"
           R"("rank":)" +
           rank + "}]}";
  };
  EXPECT_NE(as_written(verdict("3.0")), "damaged");
  EXPECT_EQ(as_written(verdict("1e30")), "damaged");
  EXPECT_EQ(as_written(verdict("18446744073709551615")), "damaged");
}

TEST(Parse, AGarbledLineIsTakenOnlyIfItIsJson) {
  std::mt19937 random(0);
  constexpr std::string_view kGarble = "{}[]\",:\\ -+.e0n\x01\xC3";
  int taken = 0;
  for (int round = 0; round < 5000; ++round) {
    std::string line = kFullLine;
    line[random() % line.size()] = kGarble[random() % kGarble.size()];
    if (as_written(line) == "damaged") continue;
    ++taken;
    EXPECT_TRUE(nlohmann::json::accept(line)) << line;
  }
  EXPECT_GT(taken, 100);
}

TEST(Parse, NothingOfTheLastLineStaysInAReusedRecord) {
  const std::string plain =
      R"({"step":8,"time":2.000000,"slots":[{"layer":"d","tensor":"e","stats":{"x":1,"y":2}}]})"
      "\n";
  StepRecord record;
  ASSERT_TRUE(parse_step(kFullLine, record) && parse_step(plain, record));
  EXPECT_EQ(format_step(record), plain);
}

using Reader = InScratchFolder;

TEST_F(Reader, ProgressRisesTowardsTheSizeOfAllFiles) {
  const std::string line = format_step(step_with(0, 1));
  for (const char* name : {"record-0000.jsonl", "record-0000-rank1.jsonl"}) {
    std::ofstream file(folder / name);
    file << format_header({0, 2});
    for (size_t size = 0; size < 1'100'000; size += line.size()) file << line;
  }
  std::vector<int64_t> done;
  read_run(
      folder, [](StepRecord&&) {},
      [&](int64_t bytes, int64_t total) {
        done.push_back(bytes);
        EXPECT_EQ(total, 2 * file_size(folder / "record-0000.jsonl"));
      });
  EXPECT_THAT(done, ::testing::ElementsAre(::testing::Gt(1e6), ::testing::Gt(2e6)));
}

}  // namespace
}  // namespace dlinspect::record
