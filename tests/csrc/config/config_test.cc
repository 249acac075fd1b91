#include "csrc/config/config.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "csrc/config/yaml.h"
#include "csrc/errors.h"

namespace dlinspect::config {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::Not;

Config parse(const std::string& text) { return parse_config(parse_yaml(text, "c.yaml")); }

// A section whose body starts on line 4.
std::string section(const std::string& body, const std::string& layers = "{layer_types: all}") {
  return "s:\n  enabled: true\n  layers: " + layers + "\n  " + body + "\n";
}

std::string logs(const std::string& settings) {
  return section("LogTensorStats: {enabled: true, " + settings + "}");
}

std::string logs_max(const std::string& settings) {
  return logs("tensors: weight, stats: max, " + settings);
}

std::string engine(const std::string& feature, const std::string& settings) {
  return section("transformer_engine: {" + feature + ": {enabled: true, " + settings + "}}");
}

std::string selects(const std::string& layers) {
  return section("LogTensorStats: {enabled: true, tensors: weight, stats: max}", layers);
}

std::string error_of(const std::string& text) {
  try {
    parse(text);
  } catch (const ConfigError& error) {
    return error.what();
  }
  return "no error";
}

std::vector<int> due_steps(const std::string& settings) {
  const Schedule schedule = parse(logs_max(settings)).sections.at(0).stats.at(0).schedule;
  std::vector<int> steps;
  for (int step = 0; step <= 10; ++step) {
    if (schedule.is_due(step)) steps.push_back(step);
  }
  return steps;
}

bool takes(const std::string& layers, const std::string& name) {
  return parse(selects(layers)).sections.at(0).layers.matches(name);
}

TEST(Schedule, WindowsAreInclusiveAndFrequencyCountsFromZero) {
  EXPECT_THAT(due_steps("start_step: 2, end_step: 4"), ElementsAre(2, 3, 4));
  EXPECT_THAT(due_steps("start_end_list: [[2, 4], [9, null]]"), ElementsAre(2, 3, 4, 9, 10));
  EXPECT_THAT(due_steps("start_step: 1, freq: 5"), ElementsAre(5, 10));
  EXPECT_THAT(due_steps("start_step: 9, end_step: -1"), ElementsAre(9, 10));
  EXPECT_THAT(due_steps("start_step: 9, end_step: null, start_end_list: []"), ElementsAre(9, 10));
  EXPECT_THAT(due_steps("start_step: 9, start_end_list: [[0, 1]]"), ElementsAre(0, 1));
}

TEST(Schedule, NumbersMayBeSpeltInOtherWays) {
  for (const char* ten : {"10", "+10", "1_0", "0xA", "1e1", "10.0", "'10'"}) {
    EXPECT_THAT(due_steps(std::string("freq: ") + ten), ElementsAre(0, 10)) << ten;
  }
}

TEST(Selector, EachKindMatchesAsDocumented) {
  EXPECT_TRUE(takes("{exact_layer_names: [model.a]}", "model.a"));
  EXPECT_FALSE(takes("{exact_layer_names: [model.a]}", "model.ab"));
  EXPECT_TRUE(takes("{layer_name_regex_pattern: '.*(fc1)'}", "fc10.x"));
  EXPECT_FALSE(takes("{layer_name_regex_pattern: '^(?!.*head)'}", "model.lm_head"));
  EXPECT_TRUE(takes("{layer_types: mlp}", "model.mlp.up"));
  EXPECT_FALSE(takes("{layer_types: mlp}", "model.lm_head"));
  EXPECT_TRUE(takes("{layer_types: [mlp], layer_numbers: ['0-3', 7]}", "layers.7.mlp"));
  EXPECT_FALSE(takes("{layer_types: [mlp], layer_numbers: ['0-3', 7]}", "layers.4.mlp"));
  EXPECT_FALSE(takes("{layer_types: [mlp], layer_numbers: ['0-3', 7]}", "layers.3.attention"));
  EXPECT_TRUE(takes("{layer_numbers: all}", "lm_head"));
  for (const char* numbers : {"1", "'0-3'", "['1']", "[0-3]"}) {
    EXPECT_TRUE(takes(std::string("{layer_numbers: ") + numbers + "}", "layers.1.w2")) << numbers;
    EXPECT_FALSE(takes(std::string("{layer_numbers: ") + numbers + "}", "lm_head")) << numbers;
  }
}

TEST(Selector, TheLayerNumberIsTheFirstNumericPartElseTheFirstRunNotAfterFc) {
  EXPECT_EQ(layer_number("gpt2.layers.11.w1"), 11);
  EXPECT_EQ(layer_number("fc1.block_12.ln3"), 12);
  EXPECT_EQ(layer_number("mlp.fc2"), std::nullopt);
}

TEST(Selector, ARunawayPatternIsStopped) {
  EXPECT_THAT([] { takes("{layer_name_regex_pattern: '(a+)+$'}", std::string(60, 'a') + "b"); },
              ::testing::ThrowsMessage<ConfigError>(HasSubstr("avoid nested repeats")));
}

TEST(Targets, TheInnermostParameterWins) {
  const Config config = parse(
      engine("FakeQuantFp8",
             "quant_format: E4M3, margin: 1, tensors: [weight], gemms_struct: [{gemm: fprop}, "
             "{gemm: wgrad, "
             "margin: 2, tensors_struct: [{tensor: activation}, {tensor: gradient, margin: 3, "
             "quant_format: MXFP8E5M2}]}]"));
  std::vector<std::tuple<Gemm, TensorKind, std::optional<FakeFormat>, int>> casts;
  for (const CastRule& cast : config.sections.at(0).casts) {
    casts.emplace_back(cast.gemm, cast.tensor, cast.fake_format, cast.margin);
  }
  EXPECT_THAT(
      casts,
      ElementsAre(std::tuple(Gemm::kFprop, TensorKind::kWeight, FakeFormat::kFp8E4M3, 1),
                  std::tuple(Gemm::kWgrad, TensorKind::kActivation, FakeFormat::kFp8E4M3, 2),
                  std::tuple(Gemm::kWgrad, TensorKind::kGradient, FakeFormat::kMxfp8E5M2, 3)));
}

TEST(Features, EveryNameOfTheDisablingFeaturesWorks) {
  for (const char* name : {"DisableQuantizationGEMM", "DisableFP8GEMM", "DisableFp8Gemm"}) {
    EXPECT_THAT(parse(engine(name, "gemms: dgrad")).sections.at(0).high_precision_gemms,
                ElementsAre(Gemm::kDgrad));
  }
  for (const char* name : {"DisableQuantizationLayer", "DisableFP8Layer"}) {
    EXPECT_EQ(parse(engine(name, "")).sections.at(0).high_precision_gemms.size(), 3);
  }
}

TEST(Features, QuantisationStatisticsAreTakenApart) {
  const Config config = parse(engine(
      "LogFp8TensorStats",
      "tensors: weight, stats: [underflows, mxfp8_mse_columnwise, delayed_scaling_overflows%]"));
  const std::vector<QuantStat>& stats = config.sections.at(0).quant_stats.at(0).stats;
  EXPECT_EQ(stats.at(0).measure, StatKind::kUnderflows);
  EXPECT_EQ(stats.at(0).recipe, std::nullopt);
  EXPECT_EQ(stats.at(1).recipe, Scaling::kMx);
  EXPECT_TRUE(stats.at(1).columnwise);
  EXPECT_EQ(stats.at(2).recipe, Scaling::kDelayed);
  const Config nvfp4 = parse(engine("LogNvfp4TensorStats", "tensors: weight, stats: mse"));
  EXPECT_EQ(nvfp4.sections.at(0).quant_stats.at(0).stats.at(0).name, "nvfp4_mse");
}

TEST(Features, BlockRangesAreNamedAsTransformerEngineNamesThem) {
  const Config config =
      parse(logs("tensors: [weight, gradient], stats: [max_blockwise_dynamic_range, "
                 "{max_blockwise_dynamic_range: {block_size: 16, dims: 2}}]"));
  const std::vector<StatsRule>& rules = config.sections.at(0).stats;
  EXPECT_EQ(rules.at(0).stats.at(0).name(),
            "max_blockwise_dynamic_range_block_size_32_dims_1_max_over_orientations");
  EXPECT_EQ(rules.at(1).stats.at(1).name(), "max_blockwise_dynamic_range_block_size_16_dims_2");
  for (const StatsRule& rule : rules) {
    for (const Stat& stat : rule.stats) EXPECT_EQ(parse_stat(stat.name()), stat);
  }
}

TEST(Config, NothingToDoIsValid) {
  for (const char* text : {"", "# comment\n", "---\n", "{}", "s: {enabled: no, nonsense: [1]}"}) {
    EXPECT_THAT(parse(text).sections, IsEmpty()) << text;
  }
}

TEST(Config, AnchorsAndMergeKeysWork) {
  const Config config = parse(
      "base: {enabled: false, x: &log {enabled: true, tensors: weight, stats: max, freq: 2}}\n" +
      section("LogTensorStats: {<<: *log, freq: 7}") + "---\n");
  EXPECT_EQ(config.sections.at(0).stats.at(0).schedule.frequency, 7);
}

TEST(Config, TheDefaultHasNoWarnings) {
  EXPECT_THAT(default_config().sections, Not(IsEmpty()));
  EXPECT_THAT(default_config().warnings, IsEmpty());
}

TEST(Config, OldSpellingsAndIdleSettingsGetOneWarning) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {logs("tensors: [weight, output], type: [max]"), R"("type" is read as "stats")"},
      {logs("tensors: [gradients], stats: max"), R"("gradients" is read as "gradient")"},
      {selects("{layer_type: [mlp]}"), R"("layer_type" is read as "layer_types")"},
      {selects("\n  layer_name_regex_pattern: mlp"), R"(belongs under "layers")"},
      {selects("{layer_name_regex_pattern: a, layer_types: b}"), "outranks it"},
      {logs_max("tensors_struct: [{tensor: output}]"), R"("tensors_struct" outranks it)"},
      {logs_max("freq: 10, start_step: 1, end_step: 9"), "is never due"},
      {logs_max("freq: null"), "read as 1"},
      {logs("tensors: relu_input, stats: max"), R"(captures no tensor named "relu_input")"},
      {engine("PerTensorScaling", "gemms: fprop, tensors: gradient"), "takes no part in fprop"},
      {engine("DisableFP8GEMM", "gemms: fprop, freq: 2"), "acts on every step"},
      {engine("DumpTensors", "tensors: weight"), "saves nothing"},
      {section("LogTensorStats: {enabled: false}"), "has no enabled feature"},
  };
  for (const auto& [text, warning] : cases) {
    EXPECT_THAT(parse(text).warnings, ElementsAre(AllOf(HasSubstr("c.yaml:"), HasSubstr(warning))))
        << text;
  }
}

TEST(Config, AnErrorNamesFileLineKeyAndRemedy) {
  EXPECT_EQ(
      error_of(section("LogTensorStats:\n    enabled: true\n    tensors: weight\n"
                       "    stats:\n      - max\n      - l2norm")),
      R"(c.yaml:9: s.LogTensorStats.stats: unknown statistic "l2norm"; did you mean "l2_norm"?)");
}

TEST(Config, EveryFaultIsCaughtAtLoad) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {logs_max("frequency: 2"), R"(did you mean "freq"?)"},
      {logs_max("freq: 0"), "at least 1, found 0"},
      {logs_max("freq: 2.5"), R"(whole number, found "2.5")"},
      {logs_max("freq: true"), "whole number"},
      {logs_max("freq: 010"), "octal"},
      {logs_max("freq: 1.000"), "could mean 1 or 1000"},
      {logs_max("freq: 99999999999999999999"), "whole number"},
      {logs_max("start_step: 5, end_step: 2"), "before its start"},
      {logs_max("start_step: -2"), "at least -1"},
      {logs_max("start_end_list: [2, 4]"), "pairs of steps"},
      {logs_max("type: min"), R"(repeats "stats")"},
      {logs_max("gemms: [fporp]"), R"(did you mean "fprop"?)"},
      {logs("tensors: activaton, stats: max"), R"(did you mean "activation"?)"},
      {logs("tensors: [], stats: max"), "is empty"},
      {logs("stats: max"), "names no tensor"},
      {logs("tensors: weight"), R"("stats" is missing)"},
      {logs("tensors: weight, stats: 'min, max'"), "write a list as [min, max]"},
      {logs("tensors: weight, stats: underflows%"), "under LogFp8TensorStats"},
      {logs("tensors: weight, stats: [{max_blockwise_dynamic_range: {dims: 3}}]"), "at most 2"},
      {logs("tensors: weight, stats: [{max_blockwise_dynamic_range: {size: 3}}]"), "block_size"},
      {logs("stats: max, tensors_struct: [{freq: 1}]"), R"(an entry needs "tensor")"},
      {section("LogTensorStats: {tensors: weight, stats: max}"), R"("enabled" is missing)"},
      {section("LogTensorStat: {enabled: true}"), R"(did you mean "LogTensorStats"?)"},
      {section("FakeQuant: {enabled: true}"), R"(belongs under "transformer_engine")"},
      {section("layer_types: [mlp]"), R"(belongs under "layers")"},
      {engine("FakeQaunt", ""), R"(did you mean "FakeQuant"?)"},
      {engine("FakeQuant", "gemms: fprop, tensors: weight"), R"("quant_format" is missing)"},
      {engine("FakeQuant", "gemms: fprop, tensors: weight, quant_format: FP8E3M4"), "FP8E4M3"},
      {engine("PerTensorScaling", "tensors: weight"), "names no GEMM"},
      {engine("PerTensorScaling", "gemms: fprop, tensors: output"), "is never cast"},
      {engine("PerTensorScaling", "gemms: [fprop, fprop], tensors: weight"), "already modified"},
      {engine("DisableFP8GEMM", "gemms_struct: [{gemm: fprop, enabled: true}]"), "not allowed"},
      {engine("LogTensorStats", "tensors: relu_input, stats: max"), "unknown tensor"},
      {engine("LogFp8TensorStats", "tensors: weight, stats: mxfp_mse"),
       R"(did you mean "mxfp8_mse"?)"},
      {engine("LogFp8TensorStats", "tensors: weight, stats: current_scaling_mse_columnwise"),
       "no orientation"},
      {selects("{}"), "selects no layers"},
      {selects("{layer_types: []}"), "is empty"},
      {selects("{layer_numbers: ['3-1']}"), "rising range"},
      {selects("{layer_nmbers: 1}"), R"(did you mean "layer_numbers"?)"},
      {selects("{layer_name_regex_pattern: '*.mlp'}"), "write .* where a shell pattern has *"},
      {selects("{layer_name_regex_pattern: [0-9]}"), "single quotes"},
      {"s: {enabled: 'false'}", "without quotes"},
      {"s: {enable: true}", R"(did you mean "enabled"?)"},
      {"s: {enabled: false}\ns: {enabled: false}",
       "c.yaml:2: s: duplicate key \"s\", first on line 1"},
      {"enabled: true", "under a section name"},
      {"- a", "expected a mapping of named sections, found a list"},
      {"s:\n\tenabled: true", "spaces, not tabs"},
      {"```yaml\ns: {enabled: no}\n```", "Markdown fences"},
      {"s:\n  enabled:\u00A0true\n  layers: {}", "no-break spaces"},
      {"s: {enabled: [true}", "not valid YAML"},
      {"a: {enabled: no}\n---\nb: {enabled: no}", "c.yaml:3: a second YAML document"},
      {"{}, a", "YAML"},
      {"a: &loop [*loop]", "does it contain itself"},
      {"a: " + std::string(5000, '['), "nested too deeply"},
  };
  for (const auto& [text, message] : cases) {
    EXPECT_THAT(error_of(text),
                AllOf(HasSubstr("c.yaml"), HasSubstr(message), Not(HasSubstr("\n"))))
        << text;
  }
}

TEST(Config, AliasesCannotExplode) {
  std::string text = "a0: &a0 [x, x, x, x, x, x, x, x]\n";
  for (int i = 1; i < 20; ++i) {
    const std::string below = "*a" + std::to_string(i - 1);
    text += "a" + std::to_string(i) + ": &a" + std::to_string(i) + " [";
    for (int j = 0; j < 8; ++j) text += below + ",";
    text += "]\n";
  }
  EXPECT_THAT(error_of(text), HasSubstr("expands to over"));
}

}  // namespace
}  // namespace dlinspect::config
