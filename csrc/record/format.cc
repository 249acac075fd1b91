#include "csrc/record/format.h"

#include <fmt/compile.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <span>

#include "csrc/text/json.h"
#include "csrc/text/words.h"
#include "csrc/version.h"

namespace dlinspect::record {
namespace {

void append_number(std::string& out, double value) {
  if (std::isnan(value)) {
    out += R"("NaN")";
  } else if (std::isinf(value)) {
    out += value > 0 ? R"("Infinity")" : R"("-Infinity")";
  } else {
    // The shortest digits that read back as the same double.
    fmt::format_to(std::back_inserter(out), FMT_COMPILE("{}"), value);
  }
}

// Members are written with a comma after each; this ends the object or array in its place.
void close_with(std::string& out, char bracket) {
  if (out.back() == ',') out.pop_back();
  out += bracket;
  out += ',';
}

void append_values(std::string& out, std::string_view key, const std::vector<Value>& values) {
  out += quote(key) + ":{";
  for (const Value& value : values) {
    out += quote(value.stat) + ':';
    append_number(out, value.value);
    out += ',';
  }
  close_with(out, '}');
}

void append_slot(std::string& out, const SlotRecord& slot) {
  out += fmt::format(R"({{"layer":{},"tensor":{},)", quote(slot.layer), quote(slot.tensor));
  append_values(out, "stats", slot.values);
  if (std::ranges::any_of(slot.values, [](const Value& v) { return v.source_rank.has_value(); })) {
    out += R"("source_rank":{)";
    for (const Value& value : slot.values) {
      if (value.source_rank) out += fmt::format("{}:{},", quote(value.stat), *value.source_rank);
    }
    close_with(out, '}');
  }
  if (slot.histogram) {
    out += R"("exponent_histogram":[)";
    for (const auto& [exponent, count] : *slot.histogram) {
      out += fmt::format("[{},{}],", exponent, count);
    }
    close_with(out, ']');
  }
  close_with(out, '}');
}

void append_verdict(std::string& out, const Verdict& verdict) {
  out += fmt::format(R"({{"kind":{},)", quote(verdict.kind));
  if (verdict.rank)
    out += fmt::format(R"("rank":{},"node":{},)", *verdict.rank, quote(verdict.node));
  if (verdict.group) out += fmt::format(R"("group":{},)", *verdict.group);
  out += fmt::format(R"("phase":{},"slowdown":)", quote(verdict.phase));
  append_number(out, verdict.slowdown);
  out += R"(,"lost_s_per_step":)";
  append_number(out, verdict.lost_s_per_step);
  close_with(out, '}');
}

void append_numbers(std::string& out, std::string_view key, std::span<const double> numbers) {
  out += quote(key) + ":[";
  for (const double number : numbers) {
    append_number(out, number);
    out += ',';
  }
  close_with(out, ']');
}

void append_timing(std::string& out, const Timing& timing) {
  out += fmt::format(R"("timing":{{"ranks":{},"steps":{},"ranks_per_band":{},)", timing.ranks,
                     timing.steps, timing.ranks_per_band);
  append_numbers(out, "median_phase_s", timing.median_phase_s);
  append_numbers(out, "band_slowdowns", timing.band_slowdowns);
  out += R"("slowest":[)";
  for (const RankTiming& rank : timing.slowest) {
    out += fmt::format(R"({{"rank":{},"node":{},"slowdown":)", rank.rank, quote(rank.node));
    append_number(out, rank.slowdown);
    out += ',';
    append_numbers(out, "phase_s", rank.phase_s);
    close_with(out, '}');
  }
  close_with(out, ']');
  close_with(out, '}');
}

void append_order(std::string& out, const std::vector<Call>& order) {
  out += R"("order":[)";
  for (const Call& call : order) {
    out += fmt::format(R"({{"layer":{},"tensor":{},"type":{}}},)", quote(call.layer),
                       quote(call.tensor), quote(call.type));
  }
  close_with(out, ']');
}

void append_origin(std::string& out, const Origin& origin) {
  out += fmt::format(R"("origin":{{"layer":{},"tensor":{},)", quote(origin.layer),
                     quote(origin.tensor));
  if (!origin.neighbour.empty()) out += fmt::format(R"("neighbour":{},)", quote(origin.neighbour));
  if (origin.micro_batch) out += fmt::format(R"("micro_batch":{},)", *origin.micro_batch);
  out += fmt::format(R"("precedence":[{}],"message":{},"next_step":{}}},)",
                     fmt::join(origin.precedence, ","), quote(origin.message),
                     quote(origin.next_step));
}

}  // namespace

std::string format_header(const Header& header) {
  const Json json = {{"format", kFormatName},
                     {"version", kFormatVersion},
                     {"written_by", fmt::format("dlinspect {}", kVersion)},
                     {"start_step", header.start_step},
                     {"world_size", header.world_size}};
  return json.dump() + '\n';
}

std::string format_step(const StepRecord& record) {
  std::string out = fmt::format(R"({{"step":{},"time":{:.6f},)", record.step, record.time);
  if (record.rank) out += fmt::format(R"("rank":{},)", *record.rank);
  if (record.recalled) out += R"("recalled":true,)";
  if (record.loss_scale) {
    out += R"("loss_scale":)";
    append_number(out, *record.loss_scale);
    out += ',';
  }
  if (!record.slots.empty()) {
    out += R"("slots":[)";
    for (const SlotRecord& slot : record.slots) append_slot(out, slot);
    close_with(out, ']');
  }
  if (!record.scalars.empty()) append_values(out, "scalars", record.scalars);
  if (!record.verdicts.empty()) {
    out += R"("verdicts":[)";
    for (const Verdict& verdict : record.verdicts) append_verdict(out, verdict);
    close_with(out, ']');
  }
  if (record.timing) append_timing(out, *record.timing);
  if (!record.order.empty()) append_order(out, record.order);
  if (record.origin) append_origin(out, *record.origin);
  close_with(out, '}');
  out.back() = '\n';
  return out;
}

}  // namespace dlinspect::record
