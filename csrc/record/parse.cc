#include "csrc/record/parse.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "csrc/errors.h"
#include "csrc/record/json_cursor.h"
#include "csrc/text/encoding.h"
#include "csrc/version.h"

namespace dlinspect::record {
namespace {

using Tree = nlohmann::json;

constexpr int kWidestExponent = 1074;  // of a double

double non_finite_named(std::string_view name) {
  if (name == "NaN") return NAN;
  if (name == "Infinity") return INFINITY;
  if (name == "-Infinity") return -INFINITY;
  throw DamagedLine();
}

double parse_number(const Tree& json) {
  return json.is_string() ? non_finite_named(json.get<std::string>()) : json.get<double>();
}

double parse_number(JsonCursor& json) {
  return json.peek() == '"' ? non_finite_named(json.string()) : json.number<double>();
}

// Takes the place of the next of the `used` items, and so of the memory that it had in the last
// line.
template <class Item>
Item& next_of(std::vector<Item>& items, size_t& used) {
  if (used == items.size()) items.emplace_back();
  return items[used++];
}

// Comparing is cheaper than assigning, and names seldom change from line to line.
void set_name(std::string& name, std::string_view text) {
  if (name != text) name = text;
}

// Tools that rewrite JSON spell an absent key as null.
bool skips_null(JsonCursor& json) { return json.peek() == 'n' && json.tree().is_null(); }

void parse_values(JsonCursor& json, std::vector<Value>& values) {
  constexpr size_t kUsualValues = 10;
  values.reserve(kUsualValues);
  size_t used = 0;
  json.object([&](std::string_view stat) {
    Value& value = next_of(values, used);
    set_name(value.stat, stat);
    value.value = parse_number(json);
    value.source_rank.reset();
  });
  values.resize(used);
}

void parse_source_ranks(JsonCursor& json, std::vector<Value>& values) {
  json.object([&](std::string_view stat) {
    const auto value = std::ranges::find(values, stat, &Value::stat);
    if (skips_null(json)) return;
    const auto rank = json.number<int64_t>();
    if (value != values.end()) value->source_rank = rank;
  });
}

void parse_histogram(JsonCursor& json, std::vector<ExponentBin>& bins) {
  json.array([&] {
    std::array<int64_t, 2> pair{};
    size_t size = 0;
    json.array([&] {
      if (size == pair.size()) throw DamagedLine();
      pair[size++] = json.number<int64_t>();
    });
    const auto [exponent, count] = pair;
    if (size < pair.size() || exponent < -kWidestExponent || exponent > kWidestExponent) {
      throw DamagedLine();
    }
    bins.push_back({static_cast<int>(exponent), count});
  });
}

void parse_slot(JsonCursor& json, SlotRecord& slot) {
  bool has_layer = false;
  bool has_tensor = false;
  bool has_stats = false;
  std::string early_ranks;
  slot.histogram.reset();
  json.object([&](std::string_view key) {
    if (skips_null(json)) return;
    if (key == "layer") {
      set_name(slot.layer, json.string());
      has_layer = true;
    } else if (key == "tensor") {
      set_name(slot.tensor, json.string());
      has_tensor = true;
    } else if (key == "stats") {
      parse_values(json, slot.values);
      has_stats = true;
    } else if (key == "source_rank" && has_stats) {
      parse_source_ranks(json, slot.values);
    } else if (key == "source_rank") {
      early_ranks = json.raw_value();
    } else if (key == "exponent_histogram") {
      parse_histogram(json, slot.histogram.emplace());
    } else {
      json.tree();
    }
  });
  if (!has_layer || !has_tensor || !has_stats) throw DamagedLine();
  if (!early_ranks.empty()) {
    JsonCursor ranks(early_ranks);
    parse_source_ranks(ranks, slot.values);
  }
}

Verdict parse_verdict(const Tree& json) {
  Verdict verdict;
  json.at("kind").get_to(verdict.kind);
  if (json.contains("rank")) verdict.rank = parse_integer(json.at("rank"));
  verdict.node = json.value("node", "");
  verdict.phase = json.value("phase", "");
  verdict.slowdown = parse_number(json.at("slowdown"));
  verdict.lost_s_per_step = parse_number(json.at("lost_s_per_step"));
  if (json.contains("group")) verdict.group = parse_integer(json.at("group"));
  return verdict;
}

PhaseSeconds parse_phases(const Tree& json) {
  PhaseSeconds seconds{};
  for (size_t phase = 0; phase < seconds.size(); ++phase) {
    seconds[phase] = parse_number(json.at(phase));
  }
  return seconds;
}

Timing parse_timing(const Tree& json) {
  Timing timing;
  timing.ranks = parse_integer(json.at("ranks"));
  timing.steps = parse_integer(json.at("steps"));
  timing.ranks_per_band = parse_integer(json.at("ranks_per_band"));
  timing.median_phase_s = parse_phases(json.at("median_phase_s"));
  for (const Tree& band : json.at("band_slowdowns")) {
    timing.band_slowdowns.push_back(parse_number(band));
  }
  for (const Tree& rank : json.at("slowest")) {
    timing.slowest.push_back({parse_integer(rank.at("rank")), rank.at("node").get<std::string>(),
                              parse_number(rank.at("slowdown")), parse_phases(rank.at("phase_s"))});
  }
  return timing;
}

Origin parse_origin(const Tree& json) {
  Origin origin;
  json.at("layer").get_to(origin.layer);
  json.at("tensor").get_to(origin.tensor);
  origin.neighbour = json.value("neighbour", "");
  if (json.contains("micro_batch")) origin.micro_batch = parse_integer(json.at("micro_batch"));
  for (size_t i = 0; i < origin.precedence.size(); ++i) {
    origin.precedence[i] = parse_integer(json.at("precedence").at(i));
  }
  json.at("message").get_to(origin.message);
  json.at("next_step").get_to(origin.next_step);
  return origin;
}

// The members that few lines have, or that are small.
void parse_rare_member(const std::string& key, const Tree& json, StepRecord& record) {
  if (key == "verdicts") {
    for (const Tree& verdict : json) record.verdicts.push_back(parse_verdict(verdict));
  } else if (key == "timing") {
    record.timing = parse_timing(json);
  } else if (key == "recalled") {
    json.get_to(record.recalled);
  } else if (key == "order") {
    for (const Tree& call : json) {
      record.order.push_back({call.at("layer").get<std::string>(),
                              call.at("tensor").get<std::string>(), call.value("type", "")});
    }
  } else if (key == "origin") {
    record.origin = parse_origin(json);
  }
}

void parse_line(JsonCursor& json, StepRecord& record) {
  std::vector<SlotRecord> slots = std::move(record.slots);
  record = {};
  size_t used = 0;
  bool has_step = false;
  bool has_time = false;
  json.object([&](std::string_view key) {
    if (skips_null(json)) return;
    if (key == "step") {
      record.step = json.number<int64_t>();
      // Differences of steps must not overflow.
      has_step = record.step > -(int64_t{1} << 62) && record.step < int64_t{1} << 62;
    } else if (key == "time") {
      record.time = json.number<double>();
      has_time = true;
    } else if (key == "rank") {
      record.rank = json.number<int64_t>();
    } else if (key == "loss_scale") {
      record.loss_scale = parse_number(json);
    } else if (key == "slots") {
      json.array([&] { parse_slot(json, next_of(slots, used)); });
    } else if (key == "scalars") {
      parse_values(json, record.scalars);
    } else {
      const std::string name(key);
      parse_rare_member(name, json.tree(), record);
    }
  });
  json.expect_end();
  if (!has_step || !has_time) throw DamagedLine();
  slots.resize(used);
  if (used > 0) record.slots = std::move(slots);
}

}  // namespace

std::optional<Header> parse_header(std::string_view line, const std::string& file) {
  try {
    const Tree json = Tree::parse(line);
    if (json.at("format").get<std::string>() != kFormatName) return std::nullopt;
    if (const auto version = parse_integer(json.at("version")); version > kFormatVersion) {
      throw InputError(fmt::format(
          "{}:1: the record has format version {}, and dlinspect {} reads up to {}; upgrade it",
          file, version, kVersion, kFormatVersion));
    }
    return Header{parse_integer(json.at("start_step")), parse_integer(json.at("world_size"))};
  } catch (const DamagedLine&) {
    return std::nullopt;
  } catch (const Tree::exception&) {
    return std::nullopt;
  }
}

bool parse_step(std::string_view line, StepRecord& record) {
  if (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
  try {
    JsonCursor json(line);
    parse_line(json, record);
    return true;
  } catch (const DamagedLine&) {
    return false;
  } catch (const Tree::exception&) {
    return false;
  }
}

}  // namespace dlinspect::record
