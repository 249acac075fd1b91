#include "csrc/capture/agreement.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <tuple>

#include "csrc/version.h"

namespace dlinspect::capture {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SlotRequest, layer, tensor, type, rules, cast)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Offer, error, settings, slots, misses, amax_sites)

namespace {

// CBOR, since paths and messages need not be valid UTF-8.
std::string to_bytes(const nlohmann::json& json) {
  std::string bytes;
  nlohmann::json::to_cbor(json, bytes);
  return bytes;
}

std::string disagreement(const std::pair<int64_t, Offer>& a, const std::pair<int64_t, Offer>& b) {
  const Words& ours = a.second.settings;
  const Words& theirs = b.second.settings;
  const auto [our_line, their_line] = std::ranges::mismatch(ours, theirs);
  return fmt::format(
      "ranks differ in their config or arguments: rank {} has <{}> where rank {} has <{}>; pass "
      "the same on every rank",
      a.first, our_line != ours.end() ? *our_line : "nothing more", b.first,
      their_line != theirs.end() ? *their_line : "nothing more");
}

void unite_slots(const std::vector<std::pair<int64_t, Offer>>& offers, Decision& decision) {
  std::map<std::tuple<std::string, TensorKind, int64_t>, size_t> index_of;
  std::set<std::string> clashing_layers;
  Words clashes;
  for (const auto& [rank, offer] : offers) {
    decision.amax_sites.insert(offer.amax_sites.begin(), offer.amax_sites.end());
    for (const SlotRequest& slot : offer.slots) {
      const auto [known, is_new] =
          index_of.emplace(std::tuple(slot.layer, slot.tensor, slot.cast), decision.slots.size());
      if (is_new) decision.slots.push_back(slot);
      SlotRequest& united = decision.slots[known->second];
      for (const size_t rule : slot.rules) {
        if (std::ranges::count(united.rules, rule) == 0) united.rules.push_back(rule);
      }
      if (united.type != slot.type && clashing_layers.insert(slot.layer).second) {
        clashes.push_back(fmt::format("{} ({}, but {} on rank {})", quote(slot.layer), united.type,
                                      slot.type, rank));
      }
    }
  }
  if (clashes.empty()) return;
  decision.warnings.push_back(fmt::format(
      "layers of different types share a name between ranks, and their values are merged: {}. If "
      "these are pipeline stages, pass each as {{root name: module}}",
      list_some(clashes, 3)));
}

}  // namespace

Words settings_of(const config::Config& config) {
  Words lines = {fmt::format("dlinspect {}", kVersion)};
  for (const Rule& rule : rules_of(config)) {
    const Words stats =
        rule.of_cast != nullptr ? Words{rule.of_cast->name} : rule.stats->stat_names();
    lines.push_back(fmt::format(
        "{} of {}: {}, {}", rule.tensor, rule.section->layers.describe(SIZE_MAX),
        fmt::join(stats, " "),
        rule.stats != nullptr ? rule.stats->describe_schedule() : rule.schedule->describe()));
  }
  return lines;
}

std::string site_name(const std::string& layer, TensorKind tensor) {
  return fmt::format("{}/{}", layer, name_of(tensor));
}

Offer make_offer(const config::Config& config, const Selection& selection) {
  Offer offer{"", settings_of(config), selection.slots, selection.misses};
  offer.settings.push_back(selection.recipe.describe());
  for (const AmaxSite& site : selection.amax_sites) {
    offer.amax_sites[site_name(site.of.layer, site.of.tensor)] =
        selection.recipe.delayed_ceiling(site.of.tensor);
  }
  return offer;
}

Decision decide(const std::vector<std::pair<int64_t, Offer>>& offers) {
  Decision decision;
  for (const auto& [rank, offer] : offers) {
    if (offer.error.empty()) continue;
    decision.error = fmt::format("attach failed on rank {}: {}", rank, offer.error);
    return decision;
  }
  for (const auto& offer : offers) {
    if (offer.second.settings == offers.front().second.settings) continue;
    decision.error = disagreement(offers.front(), offer);
    return decision;
  }
  unite_slots(offers, decision);

  std::set<std::string> reported;
  for (const auto& offer : offers) {
    for (const auto& [key, warning] : offer.second.misses) {
      const auto misses_too = [&key](const auto& other) {
        const std::string whole_section = key.substr(0, key.rfind('\n') + 1);
        return other.second.misses.contains(key) || other.second.misses.contains(whole_section);
      };
      if (std::ranges::all_of(offers, misses_too) && reported.insert(key).second) {
        decision.warnings.push_back(warning);
      }
    }
  }
  return decision;
}

std::string serialize(const Offer& offer) { return to_bytes(offer); }

Offer parse_offer(const std::string& bytes) {
  return nlohmann::json::from_cbor(bytes).get<Offer>();
}

std::string serialize(const Decision& decision) {
  return to_bytes({{"error", decision.error},
                   {"slots", decision.slots},
                   {"amax_sites", decision.amax_sites},
                   {"warnings", decision.warnings},
                   {"run", decision.part.run.string()},
                   {"part", decision.part.number}});
}

Decision parse_decision(const std::string& bytes) {
  const nlohmann::json json = nlohmann::json::from_cbor(bytes);
  Decision decision;
  json.at("error").get_to(decision.error);
  json.at("slots").get_to(decision.slots);
  json.at("amax_sites").get_to(decision.amax_sites);
  json.at("warnings").get_to(decision.warnings);
  decision.part = {json.at("run").get<std::string>(), json.at("part").get<int64_t>()};
  return decision;
}

}  // namespace dlinspect::capture
