#include "csrc/cli/topology_output.h"

#include <cstdio>

#include "csrc/cli/output.h"
#include "csrc/text/table.h"
#include "csrc/topology/hostlist.h"

namespace dlinspect::cli {
namespace {

using topology::Network;
using topology::Placement;

Json placement_json(const Network& network, const Placement& placement) {
  const Words names = network.names_of(placement.job.hosts);
  Json json;
  json["cost"] = placement.rings().cost;
  json["lower_bound"] = placement.rings().lower_bound;
  json["hosts"] = names;
  if (!placement.job.pods.empty()) json["pods"] = placement.job.pods;
  for (const topology::GroupScore& ring : placement.rings().groups) {
    Json& entry = json["rings"].emplace_back();
    for (const int slot : ring.slots) entry["hosts"].emplace_back(names[slot]);
    entry["cost"] = ring.cost;
    entry["mean_per_hop"] = topology::mean_per_hop(ring.cost, std::ssize(ring.slots));
    entry["lower_bound"] = ring.lower_bound;
  }
  for (const topology::AxisScore& axis : placement.score.axes) {
    Json& entry = json["groups"][topology::axis_name(axis.axis)];
    entry["degree"] = placement.layout.degree(axis.axis);
    entry["cost"] = axis.cost;
    entry["mean_per_hop"] = topology::mean_per_hop(axis.cost, axis.hops);
    entry["lower_bound"] = axis.lower_bound;
    entry["farthest"] = axis.farthest;
  }
  json["worst_hosts"] = Json::array();
  for (const int slot : placement.worst_slots) {
    Json& entry = json["worst_hosts"].emplace_back();
    entry["host"] = names[slot];
    entry["first_rank"] = slot * placement.layout.ranks_per_host();
    entry["detour"] = placement.score.detours[slot];
  }
  return json;
}

}  // namespace

void print_rows(const topology::Rows& rows) {
  if (rows.cells.size() < 2) return;
  Table table(rows.alignments);
  table.add_header(rows.cells.front());
  for (size_t row = 1; row < rows.cells.size(); ++row) table.add_row(rows.cells[row]);
  fmt::print("\n{}", table.render());
}

void print_evaluation_json(const Network& network, const Placement& placement,
                           const Words& warnings) {
  Json json = placement_json(network, placement);
  json["reordered_cost"] = placement.reordered_cost.value_or(placement.rings().cost);
  json["warnings"] = warnings;
  print_json(json);
}

void print_assignment_json(const Network& network, const Placement& placement,
                           const topology::Assignment& assignment, const topology::Offer& offer,
                           const Words& warnings) {
  Json json = placement_json(network, placement);
  json["lower_bound"] = or_null(assignment.lower_bound);
  json["hostlist"] = topology::compress_hostlist(network.names_of(assignment.hosts));
  if (const Words ids = network.instance_ids_of(assignment.hosts); !ids.empty()) {
    json["instance_ids"] = ids;
  }
  json["excluded"] = network.names_of(offer.excluded);
  json["warnings"] = warnings;
  print_json(json);
}

void print_picture_json(const topology::Picture& picture, const Words& files) {
  const Network& network = picture.cluster.network();
  Json json;
  if (picture.placement) {
    json = placement_json(network, *picture.placement);
  } else {
    json["cost"] = json["lower_bound"] = Json();
    json["hosts"] = network.names_of(picture.job.hosts);
  }
  json["stragglers"] = Json::array();
  for (const topology::Straggler& straggler : picture.stragglers) {
    json["stragglers"].emplace_back(network.hosts[straggler.host].name);
  }
  json["files"] = files;
  json["warnings"] = picture.warnings;
  print_json(json);
}

}  // namespace dlinspect::cli
