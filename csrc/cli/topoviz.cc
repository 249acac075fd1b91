// dlinspect topoviz [PREFIX]
#include <array>
#include <memory>
#include <utility>

#include "csrc/cli/output.h"
#include "csrc/cli/output_files.h"
#include "csrc/cli/topology_options.h"
#include "csrc/cli/topology_output.h"
#include "csrc/cli/typed_options.h"
#include "csrc/errors.h"

namespace dlinspect::cli {
namespace {

struct VizOptions {
  TopologyOptions shared;
  std::string html;
  std::string dot;
  bool tree = false;
  bool by_stage = false;
};

// Degrees without a job show the placement that topoassign would choose.
void place_job(const TopologyOptions& options, const std::optional<topology::Layout>& layout,
               topology::Picture& picture) {
  const topology::Network& network = picture.cluster.network();
  picture.job = options.load_job(picture.cluster, layout, picture.warnings);
  if (!layout) return;
  const bool is_assigned = picture.job.hosts.empty();
  if (is_assigned) {
    const topology::Offer offer =
        topology::offer_hosts(picture.cluster, {.stragglers = picture.stragglers}, *layout);
    picture.job.hosts =
        topology::assign_within_a_pool(network, *layout, offer.hosts, picture.warnings).hosts;
  }
  picture.placement =
      topology::judge_placement(network, *layout, picture.job, is_assigned, picture.warnings);
}

void run(VizOptions& options) {
  const TopologyOptions& shared = options.shared;
  if (options.html.empty() && options.dot.empty() && !options.tree) options.html = "graph.html";
  const int printed_files = (options.html == "-" ? 1 : 0) + (options.dot == "-" ? 1 : 0);
  if (printed_files + (options.tree ? 1 : 0) + (shared.json ? 1 : 0) > 1) {
    throw InputError("--json, --tree and the file - all use stdout; give only one");
  }
  shared.check_outputs({{"--html", options.html}, {"--dot", options.dot}});
  std::optional<topology::Layout> layout;
  if (shared.has_degrees) layout.emplace(shared.degrees);
  Words warnings;
  const topology::Cluster cluster = shared.load_cluster(warnings);
  topology::Picture picture{.cluster = cluster,
                            .stragglers = shared.load_stragglers(cluster, warnings),
                            .by_stage = options.by_stage,
                            .warnings = std::move(warnings)};
  place_job(shared, layout, picture);

  Words files;
  if (!options.html.empty()) write_output(files.emplace_back(options.html), draw_page(picture));
  if (!options.dot.empty()) write_output(files.emplace_back(options.dot), draw_dot(picture));
  if (shared.json) return print_picture_json(picture, files);

  warn_on_stderr(picture.warnings);
  if (printed_files > 0) return;
  std::string text = options.tree ? draw_tree(picture) + '\n' : "";
  text += picture.summary() + ".\n";
  if (picture.placement) text += topology::describe_cost(*picture.placement) + '\n';
  for (const std::string& file : files) text += "Wrote " + file + '\n';
  write_output("-", text);
}

Command describe_topoviz() {
  const auto options = std::make_shared<VizOptions>();
  TopologyOptions& shared = options->shared;
  const auto colour = [options](const std::string& typed) {
    constexpr std::array<std::string_view, 2> kColourings = {"ring", "stage"};
    options->by_stage = parse_choice(typed, kColourings) == 1;
  };
  const std::vector<Option> own = {
      shared.pod_prefix_option(),
      path_option("--hosts", "FILE", "The job's hosts in rank order", shared.hosts),
      path_option("--stragglers", "RUN", "Mark the hosts that this run record blames",
                  shared.run_record),
      path_option("-o,--html", "FILE",
                  "Write the page here (graph.html, unless --dot or --tree is given)",
                  options->html),
      path_option("--dot", "FILE", "Write a Graphviz graph; - is stdout", options->dot),
      {"--tree", "Print a tree", &options->tree},
      {"--color", "Colour hosts by their DP ring or by their stage (ring)", colour, false,
       "ring|stage"}};
  return {.name = "topoviz",
          .summary = "Draw a network and a job on it, as a page, a graph or a terminal tree",
          .example =
              "dlinspect topoviz --topology topology.conf --hosts hostfile -t 8 -p 2 -d 4\n"
              "  dlinspect topoviz my-job",
          .options = shared.with(own, /*needs_degrees=*/false),
          .run = [options] { run(*options); }};
}

const Registration kTopoviz(describe_topoviz);

}  // namespace
}  // namespace dlinspect::cli
